"""A process that writes before and after its log has moved, and says how long its next word is."""

from orchestrator.worker.processes import attach, await_log, await_turn

if __name__ == "__main__":
    _, send = attach()
    print("before")
    await_log()
    print("after")
    send(len(await_turn()))
