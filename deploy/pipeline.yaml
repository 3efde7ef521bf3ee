# The pipeline that the files in this folder run. Replace it with yours, and keep whatever it writes
# under /var/lib/headrace-pipeline, which is its one lasting folder.
name: orders
source: {queue: orders-lake}
checkpoint: /var/lib/headrace-pipeline/checkpoints/orders
schema: order_id string, sku string, quantity int, price decimal(10,2), country string, placed_at timestamp
expect:
  positive_quantity: quantity > 0
sinks:
  - parquet: /var/lib/headrace-pipeline/tables/orders
