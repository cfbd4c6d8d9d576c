-- What celery-dlock needs in PostgreSQL. It runs this file itself if its user may create tables.
-- The file can be run again, and on the tables of an earlier release. Run it as one transaction:
--     psql --single-transaction --file postgresql.sql

DO $$
DECLARE
    privilege text;
    grantee text;
BEGIN
    IF to_regclass('dlock_leases') IS NULL THEN
        CREATE TABLE IF NOT EXISTS dlock_leases (
            digest  text COLLATE "C" PRIMARY KEY,
            scope   text COLLATE "C" NOT NULL,
            name    text NOT NULL,
            record  text NOT NULL,
            version text NOT NULL,
            expires bigint NOT NULL
        );
        CREATE INDEX IF NOT EXISTS dlock_leases_expires ON dlock_leases (expires);
    END IF;

    -- The rest goes into the schema of that table, where all who share it will look.
    PERFORM set_config('search_path', schema, true)
    FROM pg_identify_object('pg_class'::regclass, to_regclass('dlock_leases'), 0);
    IF to_regclass('dlock_rows') IS NOT NULL THEN
        RETURN;
    END IF;

    -- "place" is the digest and the id. As one column it leaves the planner no choice of index,
    -- so a plan that was made for an empty table is right for a full one.
    CREATE TABLE IF NOT EXISTS dlock_rows (
        place   text COLLATE "C" PRIMARY KEY,
        digest  text COLLATE "C" NOT NULL,
        scope   bigint,
        id      text COLLATE "C" NOT NULL,
        owner   text COLLATE "C" NOT NULL,
        weight  bigint NOT NULL,
        tier    bigint NOT NULL,
        at      bigint NOT NULL,
        stamp   bigint NOT NULL,
        since   bigint NOT NULL,
        renewed boolean NOT NULL,
        data    text NOT NULL
    );
    CREATE INDEX IF NOT EXISTS dlock_rows_order ON dlock_rows (digest, tier, at, id);
    CREATE INDEX IF NOT EXISTS dlock_rows_ends ON dlock_rows (scope, at) WHERE scope IS NOT NULL;

    -- It replaces dlock_waiters, so each role may do with it what it may do with that.
    IF to_regclass('dlock_waiters') IS NOT NULL THEN
        FOR privilege, grantee IN
            SELECT acl.privilege_type, coalesce(nullif(acl.grantee, 0)::regrole::text, 'PUBLIC')
            FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) AS acl
            WHERE oid = to_regclass('dlock_waiters')
                AND acl.privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
        LOOP
            EXECUTE format('GRANT %s ON dlock_rows TO %s', privilege, grantee);
        END LOOP;
    END IF;
END $$;

-- Carries out one step: _step.py says what that means, and pg_step.py how it is encoded.
-- It returns NULL, and changes nothing, if a name has anything but a head in dlock_leases.
-- A function that behaves differently must get another number, so that both can be in use.
CREATE OR REPLACE FUNCTION dlock_step_1(
    locks bigint[], digests text[], our_scope text, names jsonb, batches jsonb, reads jsonb
) RETURNS json LANGUAGE plpgsql
-- Only a plain index scan marks dead entries, so that the next one can skip them.
SET enable_seqscan = off SET enable_bitmapscan = off
SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
DECLARE
    clock bigint;
    next_stamp bigint;
    stamps bigint[];
    rows_read json[];

    -- For each name. No row comes before its (tier, at), so a scan starts after the dead rows
    -- that a queue leaves at its front. The tier is NULL if the name has no rows.
    loads bigint[] := array_fill(0::bigint, ARRAY[cardinality(digests)]);
    tiers bigint[];
    ats bigint[];
    had_head boolean[];
    changed boolean[];
    thinned boolean[];  -- Its first row may be gone.

    head jsonb;
    new_head text;
    op jsonb;
    ops jsonb;
    kind text;
    n int;
    number bigint;
    applies boolean;
    r dlock_rows;
BEGIN
    FOREACH number IN ARRAY locks LOOP
        applies := pg_advisory_xact_lock(number) IS NULL;  -- PERFORM would run a query.
    END LOOP;
    clock := date_part('epoch', clock_timestamp()) * 1000000;
    next_stamp := clock;

    FOR n, head IN
        SELECT array_position(digests, digest),
            CASE WHEN expires >= 4611686018427387904 THEN record::jsonb END
        FROM dlock_leases WHERE digest = ANY (digests)
    LOOP
        IF (head->'v' = '2' AND head ?& '{load,stamp}') IS NOT TRUE THEN
            RETURN NULL;
        END IF;
        had_head[n] := true;
        loads[n] := (head->'load')::bigint;
        tiers[n] := coalesce((head->'tier')::bigint, 0);
        ats[n] := coalesce((head->'at')::bigint, 0);
        next_stamp := greatest(next_stamp, (head->'stamp')::bigint + 1);
    END LOOP;

    FOR n IN 1 .. cardinality(digests) LOOP
        IF names->(n - 1)->1 = '0' THEN  -- An index, which has no head.
            tiers[n] := -9007199254740992;
            ats[n] := 0;
        ELSIF ats[n] <= clock AND names->(n - 1)->2 <> 'null' THEN  -- A record.
            WITH ended AS (
                DELETE FROM dlock_rows
                WHERE digest = digests[n] AND tier = 0 AND at BETWEEN ats[n] AND clock
                RETURNING weight
            ) SELECT sum(weight) INTO number FROM ended;
            loads[n] := loads[n] - coalesce(number, 0);
            changed[n] := number IS NOT NULL;
            thinned[n] := true;
        END IF;
    END LOOP;

    FOR batch IN 0 .. jsonb_array_length(batches) - 1 LOOP
        applies := true;
        ops := batches->batch;
        FOR i IN 0 .. jsonb_array_length(ops) - 1 LOOP
            op := ops->i;
            kind := op->>0;
            n := (op->1)::int;

            -- Guards, which come first.
            IF kind = 'Load' THEN
                applies := loads[n] BETWEEN (op->2)::bigint AND (op->3)::bigint;
            ELSIF kind = 'First' THEN
                IF tiers[n] IS NULL THEN
                    applies := op->>2 = '';
                ELSE
                    SELECT id INTO r.id FROM dlock_rows
                    WHERE digest = digests[n] AND (tier, at) >= (tiers[n], ats[n])
                    ORDER BY tier, at, id OFFSET (op->3)::bigint LIMIT 1;
                    applies := op->>2 = coalesce(r.id, '');
                END IF;
            ELSIF kind IN ('Has', 'Lacks', 'EndsWithin') THEN
                IF tiers[n] IS NULL THEN
                    applies := kind <> 'Has';
                ELSE
                    SELECT owner, at INTO r.owner, r.at FROM dlock_rows
                    WHERE place = digests[n] || (op->>2);
                    IF NOT FOUND THEN
                        applies := kind <> 'Has';
                    ELSIF kind = 'Has' THEN
                        applies := op->>3 IN ('', r.owner);
                    ELSE
                        applies := kind = 'EndsWithin' AND r.at <= clock + (op->3)::bigint;
                    END IF;
                END IF;

            -- Changes.
            ELSIF kind = 'Delete' THEN
                CONTINUE WHEN tiers[n] IS NULL;
                DELETE FROM dlock_rows
                WHERE place = digests[n] || (op->>2) AND op->>3 IN ('', owner)
                RETURNING weight INTO number;
                CONTINUE WHEN NOT FOUND;
                loads[n] := loads[n] - number;
                changed[n] := true;
                thinned[n] := true;
            ELSIF kind = 'Extend' THEN
                CONTINUE WHEN tiers[n] IS NULL;
                number := clock + (op->4)::bigint;
                UPDATE dlock_rows
                SET at = greatest(at, number), renewed = renewed OR (op->5)::boolean
                WHERE place = digests[n] || (op->>2) AND op->>3 IN ('', owner)
                    AND (at < number OR renewed < (op->5)::boolean);
            ELSIF kind = 'Notify' THEN
                PERFORM pg_notify('dlock_' || left(our_scope, 32), op->>2);
            ELSE  -- Put, Push and Spend take the old row out, and insert the new one.
                IF kind = 'Spend' THEN
                    number := (clock / (op->4)::bigint + 1) * (op->4)::bigint;
                    op := jsonb_insert(op, '{2}', to_jsonb(number));  -- Its id.
                END IF;
                IF tiers[n] IS NULL THEN
                    -- Rows are left if someone has deleted the head by hand.
                    DELETE FROM dlock_rows WHERE digest = digests[n];
                    r := NULL;
                ELSE
                    DELETE FROM dlock_rows WHERE place = digests[n] || (op->>2) RETURNING * INTO r;
                    IF FOUND THEN
                        loads[n] := loads[n] - r.weight;
                        changed[n] := true;
                        thinned[n] := true;
                    END IF;
                END IF;

                IF kind = 'Put' THEN
                    IF r.owner <> op->>3 THEN
                        r := NULL;
                    END IF;
                    r.owner := op->>3;
                    r.data := op->>4;
                    r.at := (op->5)::bigint
                        + CASE op->>6 WHEN 'now' THEN clock WHEN 'stamp' THEN next_stamp ELSE 0 END;
                    r.weight := (op->7)::bigint;
                    r.tier := (op->8)::bigint;
                ELSIF kind = 'Push' THEN
                    r.data := op->>3;
                    r.at := greatest(r.at, clock + (op->5)::bigint) + (op->4)::bigint;
                ELSE
                    r.weight := coalesce(r.weight, 0) + (op->3)::bigint;
                    r.at := greatest(r.at, number + (op->4)::bigint);
                END IF;
                r.scope := names->(n - 1)->>2;
                CONTINUE WHEN r.scope IS NOT NULL AND r.at <= clock;

                INSERT INTO dlock_rows (
                    place, digest, scope, id, owner, weight, tier, at, stamp, since, renewed, data
                ) VALUES (
                    digests[n] || (op->>2), digests[n], r.scope, op->>2, coalesce(r.owner, ''),
                    coalesce(r.weight, 0), coalesce(r.tier, 0), r.at, coalesce(r.stamp, next_stamp),
                    coalesce(r.since, clock), r.renewed IS TRUE, coalesce(r.data, '')
                );
                loads[n] := loads[n] + coalesce(r.weight, 0);
                changed[n] := true;
                IF ((coalesce(r.tier, 0), r.at) >= (tiers[n], ats[n])) IS NOT TRUE THEN
                    tiers[n] := coalesce(r.tier, 0);
                    ats[n] := r.at;
                END IF;
            END IF;
            EXIT WHEN NOT applies;
        END LOOP;
        stamps[batch + 1] := next_stamp * applies::int;
        next_stamp := next_stamp + 1;
    END LOOP;

    FOR n IN 1 .. cardinality(digests) LOOP
        CONTINUE WHEN changed[n] IS NULL OR names->(n - 1)->1 = '0';
        -- A long list is not empty, and its scans can pass a few dead rows. So one step in eight
        -- looks for its first row.
        IF thinned[n] AND (loads[n] < 8 OR clock % 8 = 0 OR names->(n - 1)->2 <> 'null') THEN
            SELECT tier, at INTO r.tier, r.at FROM dlock_rows
            WHERE digest = digests[n] AND (tier, at) >= (tiers[n], ats[n])
            ORDER BY tier, at LIMIT 1;
            tiers[n] := r.tier;
            ats[n] := r.at;
        END IF;
        IF tiers[n] IS NULL THEN
            loads[n] := 0;
            CONTINUE WHEN had_head[n] IS NULL;
            DELETE FROM dlock_leases WHERE digest = digests[n];
        ELSIF changed[n] THEN
            new_head := format(
                '{"v": 2, "load": %s, "stamp": %s, "tier": %s, "at": %s}',
                loads[n], next_stamp, tiers[n], ats[n]
            );
            IF had_head[n] THEN
                UPDATE dlock_leases SET record = new_head WHERE digest = digests[n];
            ELSE
                -- If an old worker has inserted a record meanwhile, this fails the whole step.
                INSERT INTO dlock_leases (digest, scope, name, record, version, expires) VALUES (
                    digests[n], our_scope, names->(n - 1)->>0, new_head, '',
                    (names->(n - 1)->1)::bigint
                );
            END IF;
        END IF;
    END LOOP;

    FOR i IN 0 .. jsonb_array_length(reads) - 1 LOOP
        op := reads->i;
        n := (op->0)::int;
        number := (op->4)::int;
        CONTINUE WHEN tiers[n] IS NULL OR (stamps[abs(number)] > 0) <> (number > 0);
        IF op->>1 <> '' THEN
            rows_read := rows_read || (
                SELECT json_build_array(i, id, owner, data, weight, tier, at, stamp, since, renewed)
                FROM dlock_rows WHERE place = digests[n] || (op->>1)
            );
        ELSE
            rows_read := rows_read || ARRAY(
                SELECT json_build_array(i, id, owner, data, weight, tier, at, stamp, since, renewed)
                FROM (
                    SELECT * FROM dlock_rows
                    WHERE digest = digests[n] AND (tier, at) >= (tiers[n], ats[n])
                    ORDER BY tier, at, id OFFSET (op->3)::bigint LIMIT (op->2)::bigint
                ) AS front
            );
        END IF;
    END LOOP;
    RETURN json_build_array(clock, stamps, loads, rows_read);
END $$;

-- The short way for an Alone of _step.py, whose record is the first of the names. It writes what
-- the step would, and returns the stamp. If anything is in the way, it carries out that step.
CREATE OR REPLACE FUNCTION dlock_alone_1(
    locks bigint[], digests text[], our_scope text, names jsonb,
    row_id text, row_owner text, row_data text, micros bigint
) RETURNS json LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off
SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
DECLARE
    is_locked boolean := pg_advisory_xact_lock(locks[1]) IS NULL;
    clock bigint := date_part('epoch', clock_timestamp()) * 1000000;
    batch jsonb := '[]';
    reads jsonb := '[]';
BEGIN
    IF micros > 0 THEN
        WITH head AS (
            INSERT INTO dlock_leases (digest, scope, name, record, version, expires)
            SELECT digests[1], our_scope, names->0->>0, format(
                '{"v": 2, "load": 1, "stamp": %s, "tier": 0, "at": %s}', clock + 1, clock + micros
            ), '', (names->0->1)::bigint
            WHERE NOT EXISTS (SELECT FROM dlock_leases WHERE digest = ANY (digests))
                AND NOT EXISTS (SELECT FROM dlock_rows WHERE digest = digests[1])
            RETURNING digest
        ) INSERT INTO dlock_rows (
            place, digest, scope, id, owner, weight, tier, at, stamp, since, renewed, data
        ) SELECT digest || row_id, digest, (names->0->2)::bigint, row_id, row_owner, 1, 0,
            clock + micros, clock, clock, false, row_data
        FROM head;
    ELSE
        WITH head AS (
            DELETE FROM dlock_leases
            WHERE digest = digests[1] AND starts_with(record, '{"v": 2, "load": 1,')
                AND NOT EXISTS (SELECT FROM dlock_leases WHERE digest = ANY (digests[2:]))
                AND ARRAY(
                    SELECT id = row_id AND owner = row_owner AND at > clock
                    FROM dlock_rows WHERE digest = digests[1] LIMIT 2
                ) = '{true}'
            RETURNING digest
        ) DELETE FROM dlock_rows WHERE place = (SELECT digest || row_id FROM head);
    END IF;
    IF FOUND THEN
        RETURN to_json(clock);
    END IF;

    FOR n IN 1 .. cardinality(digests) LOOP
        batch := batch || jsonb_build_array(CASE
            WHEN n = 1 AND micros = 0 THEN jsonb_build_array('Has', 1, row_id, row_owner)
            ELSE jsonb_build_array('Load', n, 0, 0)
        END);
        reads := reads || jsonb_build_array(jsonb_build_array(n, '', 3, 0, -1));
    END LOOP;
    batch := batch || jsonb_build_array(jsonb_build_array(
        CASE WHEN micros > 0 THEN 'Put' ELSE 'Delete' END,
        1, row_id, row_owner, row_data, micros, 'now', 1, 0
    ));
    RETURN dlock_step_1(locks, digests, our_scope, names, jsonb_build_array(batch), reads);
END $$;
