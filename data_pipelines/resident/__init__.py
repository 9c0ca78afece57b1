"""Proxies for sources whose data is resident in device memory. They return row indices."""
