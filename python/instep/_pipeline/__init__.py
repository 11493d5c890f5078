"""What ``instep.pipeline`` is made of. Each module imports only those listed before it.

``layout``   the constructor's arguments, checked and cut into stages
``parcels``  tensors on their way between stages, and batches cut into micro-batches
``links``    two autograd functions that stand in for work done elsewhere
``service``  how a worker takes requests
``stage``    one stage's layers, run forwards, again, and backwards
``held``     a result that stays on its worker
``worker``   a worker's stages, and its part in one call
``crew``     how the caller makes requests, and explains their failure
``contexts`` what ties a pipe to a distributed autograd context
``result``   the RRef that the caller gets

Workers differentiate their micro-batches with local autograd, in a fixed order. Distributed
autograd would run them all at once, and hangs or leaves gradients out if anything that crossed
between workers goes unused. So it sees only one token for each worker and context, which depends on
that worker's parameters. All that a pipe returns depends on the tokens, through a node on the
caller that runs the workers' backward. In its turn, a token hands over what has accumulated.
"""
