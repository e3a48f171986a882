"""What every HTTP route stands on: the processes, connections, access control, errors and OpenAPI document."""
