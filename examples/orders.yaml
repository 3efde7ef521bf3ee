# The order pipeline. With a broker running:
#   headrace publish orders-lake --orders --count 10000
#   headrace pipeline run examples/orders.yaml --until-empty
name: orders
source: {queue: orders-lake, format: json}
every: 10s
archive: out/raw
schema: >-
  order_id string, sku string, quantity int, price decimal(10,2), country string,
  placed_at timestamp
expect:
  positive_quantity: quantity > 0
dedupe: {keys: [order_id], within: 1h}
transform: SELECT *, quantity * price AS total, date(placed_at) AS day FROM messages
sinks:
  - parquet: out/orders
    partition_by: [day]
  - delta: out/orders_delta
  - queue: large-orders
    where: total > 250
