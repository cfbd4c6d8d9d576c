"""A throwaway Valkey server."""

from tests.support.servers import ROOT, Redis, program


class Valkey(Redis):
    def command(self):
        return [program("valkey-server", ROOT / ".servers/valkey/bin"), *super().command()[1:]]
