"""The `headrace serve` process.

`config` joins flags, variables, the YAML file and any of the `profiles` into one `Config`.
`process` then claims the ports (`sockets`), raises the limit on open files (`file_limit`), reads
the keys (`keys_file`), and starts a broker on its own or a member of a cluster (`cluster_setup`).
`listeners` puts each protocol on its port. HTTP starts first, so that health checks are answered
while the journal is being read. A signal drains the broker and stops it.
"""
