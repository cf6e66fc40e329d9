"""llama.cpp's RPC wire format and the proxies that transport it. This package depends only on byte streams."""
