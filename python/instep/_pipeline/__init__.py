"""What ``instep.pipeline`` is made of. Each module imports only those listed before it.

``layout``        the constructor's arguments, checked and cut into stages
``payloads``      tensors on their way between stages, and batches cut into micro-batches
``phonies``       two autograd functions that represent work done on another worker
``service``       how a worker takes requests
``stage``         one stage's layers: forward, recomputation and backward
``remote_value``  a result that stays on its worker
``worker``        a worker's stages, and its part in one call
``worker_set``    how the caller makes requests, and explains their failure
``contexts``      a pipe's state in a distributed autograd context
``result``        the RRef that the caller gets

Workers differentiate their micro-batches with local autograd, in a fixed order. Distributed
autograd would run them all at once, and hangs or leaves gradients out if anything that crossed
between workers goes unused. So it sees only one anchor tensor for each worker and context, which
depends on that worker's parameters. All that a pipe returns depends on the anchors, through a node
on the caller that runs the workers' backward. An anchor's backward then returns the worker's
accumulated gradients to distributed autograd.
"""
