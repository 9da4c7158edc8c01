raise ModuleNotFoundError("No module named 'grpc'", name="grpc")
