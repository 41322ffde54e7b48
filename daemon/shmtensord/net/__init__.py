"""The sockets, the loop that serves them, and one handler for each command.

Two sockets for each client
---------------------------

Requests and replies travel over ZeroMQ (`router.py`). ZeroMQ cannot pass fds, and does not say who
is on the other end or when they die. So each client also has a plain Unix *side socket*
(`side_socket.py`), which does all three. A client greets on it and gets a token, which it puts in
every request. `peers.py` has all the side sockets, and `listeners.py` the sockets that accept them.

The way of a request
--------------------

One thread serves everyone, so no state needs a lock. For each request, `loop.py`:

1. finds the sender by its token, and ends the leases that the request releases;
2. calls the command's handler, in `handlers/`, with the `Context` and the `Incoming` request;
3. does the I/O that the handler's changes to the store call for (`Context.apply_changes`);
4. sends the reply, or the error that the handler raised, once those changes that concern the disk
   are synced;
5. resumes the requests that were waiting for what has changed.

A handler that cannot answer yet
--------------------------------

A handler must never block. One that may have to wait is a generator, which yields what it awaits
and at last returns its reply:

    def get(context, request, command):
        while there is no such entry:
            yield Change(key, refusal)
        return the reply

`waits.py` has the two things to yield: a `Pause` and a `Change`. The loop puts the generator on the
`WaitList`, and serves others until it is due. Two rules follow:

- Anything may change during a `yield`. A handler looks up afterwards what it then relies on.
- A handler may never be resumed: it is closed if its client cancels the request or hangs up, or
  if the request's `wait` runs out. So across a `yield` it owns nothing but the lease that has the
  request's id, which a cancellation and a hang-up both end.
"""
