"""What the library and the daemon say to each other. Both import it, so it is defined only once.

A daemon's address is a folder with two Unix sockets in it (`address`). A client opens both:

    handles.sock    The *side socket*. It carries the greeting, and after that only fds. Through it
                    the kernel tells the daemon who the client is, and when the client has died.
    requests.sock   A ZeroMQ socket, for requests, replies and events. It cannot carry fds.

A conversation goes like this:

1. The client sends a `Hello` on the side socket. The daemon answers with a `Welcome`, which has a
   token, or with a `Rejection`, as it does if their protocol numbers differ (`greeting`).
2. The client sends requests. Each is one msgpack map, with the fields of a command and those of an
   `Envelope`: the token, a random id and a deadline (`commands`). That id also names any lease or
   version that the request begins. So a client can repeat or cancel a request whose reply it
   never saw.
3. The daemon answers each request with a reply of the same id, in any order (`replies`). If fds
   belong to a request or a reply, they are sent first, on the side socket, labelled with that id.
4. The client closes the side socket, or dies. That ends all of its leases.

`codec` turns messages into bytes and back, and checks their types. `entry` has the reports that
users see, `metadata` packs a user's own dict, and `limits` has the bounds that both sides enforce.
The bytes of tensors never pass through either socket. docs/protocol.md lists every field.
"""
