"""Ways to watch a function or a process without changing it."""

from unittest.mock import patch

import psutil


def listening(process):
    return [own.laddr.ip for own in process.net_connections("inet") if own.status == psutil.CONN_LISTEN]


def spying(owner, name, look):
    real = getattr(owner, name)

    def spy(*arguments, **options):
        result = real(*arguments, **options)
        look(result, *arguments, **options)
        return result

    return patch.object(owner, name, spy)
