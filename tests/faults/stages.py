"""Stopping a request at a chosen point of its way, so that a fault meets it exactly there."""

from tests.fleet import wait_until

STAGES = ("reserved", "computing", "fetching", "decoding")
INSIDE_PAGES = 20_000  # bytes into a transfer


def held_at(rig, stage, fields, **options):
    """A stream that has come as far as `stage`, and goes on when the rig is healed."""
    prefill, decode = rig.prefill[0], rig.decode[0]
    if stage == "reserved":  # the decode worker has reserved pages, and has not heard of the offer
        prefill.link.hold()
    elif stage == "computing":
        prefill.controls.steps = 1
    elif stage == "fetching":
        prefill.pages.arm("hold", INSIDE_PAGES)
    else:
        decode.controls.steps = 3
    stream = rig.stream(fields, **options)
    wanted = {
        "reserved": {"prefill": "offered", "decode": "reserved"},
        "decoding": {"decode": "running"},
    }.get(stage, {"prefill": "offered", "decode": "fetching"})
    stream.wait_for({"fetching": 1, "decoding": 4}.get(stage, 0))
    wait_until(lambda: rig.holdings(fields) == wanted, 30, f"Redis to show {wanted}")
    return stream
