raise ModuleNotFoundError("No module named 'aiohttp'", name="aiohttp")
