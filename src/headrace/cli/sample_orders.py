"""Made-up order events, for trying things out."""

import json
import random
from collections.abc import Iterator
from datetime import UTC, datetime

SCHEMA = (
    "order_id string, sku string, quantity int, price decimal(10,2), country string, "
    "placed_at timestamp"
)

_PRICES = {"kettle": 24.5, "lamp": 18.99, "mug": 6.25, "notebook": 3.4, "umbrella": 12.0}
_COUNTRIES = ("BR", "DE", "FR", "GB", "IN", "JP", "US")


def generate(seed: int | None = None) -> Iterator[bytes]:
    chance = random.Random(seed)
    while True:
        sku = chance.choice(list(_PRICES))
        order = {
            "order_id": f"{chance.getrandbits(64):016x}",
            "sku": sku,
            "quantity": chance.randint(1, 12),
            "price": _PRICES[sku],
            "country": chance.choice(_COUNTRIES),
            "placed_at": datetime.now(UTC).isoformat(timespec="milliseconds"),
        }
        yield json.dumps(order).encode()
