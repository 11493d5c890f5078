"""What ``instep.functional`` is made of. Each module imports only those listed before it.

``signatures``   what a rank says about its call, and the comparison of all ranks' signatures
``linear_maps``  six linear maps over c10d, and the adjoint of each
``agreement``    the exchange of signatures that comes before any data moves
``eager``        the maps as an autograd function
``traced``       the maps as operators, for ``torch.compile(fullgraph=True)``
"""
