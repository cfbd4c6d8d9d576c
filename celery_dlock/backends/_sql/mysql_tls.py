"""Reads the TLS options of MySQL, in the spellings of both PyMySQL and SQLAlchemy.

PyMySQL takes any text for true, and drops its option ``ssl`` if another TLS option is given. That
is where SQLAlchemy puts the files that a URL names. So all of them are gathered in ``ssl``.
"""

import ssl
from collections.abc import Mapping

from celery_dlock._base.values import switch

#: Each option's name inside ``ssl``.
_NAMES = {
    "ssl_ca": "ca",
    "ssl_capath": "capath",
    "ssl_cert": "cert",
    "ssl_key": "key",
    "ssl_key_password": "password",
    "ssl_cipher": "cipher",
    "ssl_check_hostname": "check_hostname",
    "ssl_verify_identity": "check_hostname",
    "ssl_verify_cert": "verify_mode",
}
_SWITCHES = ("ssl_check_hostname", "ssl_verify_identity", "ssl_verify_cert")
_MODES = {"none": False, "optional": True, "required": True}


def with_tls(given: Mapping[str, object]) -> dict[str, object]:
    """PyMySQL's arguments, with no other TLS option than ``ssl`` or ``ssl_disabled``."""
    rest = {name: value for name, value in given.items() if name not in _NAMES}
    whole, disabled = rest.pop("ssl", None), rest.pop("ssl_disabled", None)
    is_switch = whole is not None and not isinstance(whole, Mapping | ssl.SSLContext)
    if switch("ssl_disabled", disabled or False) or (is_switch and not switch("ssl", whole)):
        return rest | {"ssl_disabled": True}
    if isinstance(whole, ssl.SSLContext):
        return rest | {"ssl": whole}
    tls = dict(whole) if isinstance(whole, Mapping) else {}
    # As in PyMySQL, only an authority inside ``ssl`` makes it check the host's name unasked.
    checks_name = bool(tls.get("ca") or tls.get("capath")) and "ssl_verify_cert" not in given
    is_wanted = is_switch or bool(tls)
    for name, inner in _NAMES.items():
        if (value := given.get(name)) is not None:
            if name in _SWITCHES:
                value = switch(name, _MODES.get(str(value).lower(), value))
            tls[inner], is_wanted = value, is_wanted or bool(value)
    if not is_wanted:
        return rest
    tls["check_hostname"] = switch("check_hostname", tls.get("check_hostname", checks_name))
    if tls["check_hostname"]:
        tls["verify_mode"] = True
        if not (tls.get("ca") or tls.get("capath")):  # Without one, PyMySQL checks no name.
            system = ssl.get_default_verify_paths()
            tls |= {"ca": system.cafile, "capath": system.capath or system.openssl_capath}
    return rest | {"ssl": tls}
