"""The commands that look after shards. Each URL is a daemon's own, and the root key is TURNKEEP_API_KEY."""

from pathlib import Path
from typing import Annotated

import typer

from turnkeep.cli import common
from turnkeep.cli.common import counted, say

Urls = Annotated[list[str], typer.Argument(metavar="URL...", help="Every shard's own address.")]


def shards_assign(
    map_file: Annotated[Path, typer.Argument(metavar="MAP", help="HAProxy's slots.map.")], urls: Urls
) -> None:
    """Give new or restored shards their slots."""
    from turnkeep.sharding import cluster, slots

    cluster.assign(slots.read_map(map_file), [cluster.Remote(url) for url in urls])
    say("Every shard serves the slots that the map gives it.")


def shards_map(urls: Urls) -> None:
    """Print HAProxy's slots.map, from what the shards serve."""
    from turnkeep.sharding import cluster, slots

    say("\n".join(slots.map_lines(cluster.owners_of([cluster.Remote(url) for url in urls]))))


def shards_keys(keys_file: Annotated[Path, typer.Argument(metavar="FILE", help="The daemons' keys file.")]) -> None:
    """Print HAProxy's keys.map: each key's hash, and its user's slot."""
    from turnkeep.server.identity import Keys
    from turnkeep.sharding.slots import slot_of

    for digest, holder in Keys(None, keys_file).holders.items():
        if holder:
            say(f"{digest.hex().upper()} {slot_of(holder.account, holder.user)}")


def shards_move(
    slots: Annotated[str, typer.Argument(metavar="SLOTS", help="Such as 7, or 100:199, or 7,100:199.")],
    source_url: Annotated[str, typer.Option("--from", metavar="URL", help="The shard that serves them.")],
    target_url: Annotated[str, typer.Option("--to", metavar="URL", help="The shard that is to.")],
    cancel: Annotated[bool, typer.Option("--cancel", help="Take back a slot whose move was cut short.")] = False,
) -> None:
    """Move slots, one at a time. If it is cut short, run it again."""
    from turnkeep.sharding import cluster
    from turnkeep.sharding.slots import parse_slots

    chosen, source = parse_slots(slots), cluster.Remote(source_url)
    if cancel:
        taken_back = sum(cluster.cancel(slot, source) for slot in chosen)
        say(f"{source.name} has taken back {counted(taken_back, 'slot')}.")
    target, moved = cluster.Remote(target_url), 0
    with common.progress("Slots", len(chosen)) as advance:
        for done, slot in enumerate(chosen, 1):
            try:
                if cancel:
                    cluster.discard(slot, source, target)
                else:
                    moved += cluster.move(slot, source, target)
            except BaseException:
                common.warn(f"Stopped at slot {slot}. Its users may be refused until you run this again, or --cancel.")
                raise
            advance(done, len(chosen))
    if not cancel:
        say(f"Moved {counted(moved, 'slot')} to {target.name}. Now renew HAProxy's map with `turnkeep shards-map`.")


commands = [shards_assign, shards_keys, shards_map, shards_move]
