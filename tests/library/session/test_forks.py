"""What the fork hook leaves a child with."""


def test_a_child_closes_the_side_socket_that_only_an_unclaimed_transfer_kept(daemon, run):
    code = """
        import pickle
        client.put("w", 1)
        pickle.dumps(client.lease("w", framework="numpy"))
        side = client.connection.channel._side
        del client
        if not os.fork():
            say(side.fileno())
            os._exit(0)
        os.wait()
    """
    assert run(daemon, code).finish() == "-1"


def test_a_server_may_run_only_the_childs_half_of_the_hook(daemon, run):
    code = """
        import ctypes
        sys.unraisablehook = say
        client.put("w", 1)
        if not ctypes.PyDLL(None).fork():
            ctypes.pythonapi.PyOS_AfterFork_Child()
            say(shmtensor.connect().get("w", framework="numpy"))
            os._exit(0)
        os.wait()
    """
    assert run(daemon, code).finish() == "1"
