"""What ``instep.functional`` is made of. Each module imports only those listed before it.

``claims``     what a rank says that it is about to do, and the comparison of all ranks' claims
``wire``       six linear maps over c10d, and the adjoint of each
``agreement``  the exchange of claims that comes before any data moves
``eager``      the maps as an autograd function
``traced``     the maps as operators, for ``torch.compile(fullgraph=True)``
"""
