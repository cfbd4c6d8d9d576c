-- What celery-dlock needs in MySQL or MariaDB. It runs this file itself if its user may create
-- tables. The file can be run again, and on the tables of an earlier release.
CREATE TABLE IF NOT EXISTS dlock_leases (
    digest  VARCHAR(64) PRIMARY KEY,
    scope   VARCHAR(64) NOT NULL,
    name    LONGTEXT NOT NULL,
    record  LONGTEXT NOT NULL,
    version VARCHAR(32) NOT NULL,
    expires BIGINT NOT NULL,
    INDEX dlock_leases_expires (expires)
) ENGINE = InnoDB CHARACTER SET ascii COLLATE ascii_bin;

CREATE TABLE IF NOT EXISTS dlock_rows (
    place   VARBINARY(319) PRIMARY KEY,
    digest  VARCHAR(64) NOT NULL,
    scope   BIGINT,
    id      VARBINARY(255) NOT NULL,
    owner   VARBINARY(255) NOT NULL,
    weight  BIGINT NOT NULL,
    tier    BIGINT NOT NULL,
    at      BIGINT NOT NULL,
    stamp   BIGINT NOT NULL,
    since   BIGINT NOT NULL,
    renewed BOOLEAN NOT NULL,
    data    LONGBLOB NOT NULL,
    INDEX dlock_rows_order (digest, tier, at, id),
    INDEX dlock_rows_ends (scope, at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET ascii COLLATE ascii_bin;
