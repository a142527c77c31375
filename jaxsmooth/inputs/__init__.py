"""From what users hold to the arrays that the core takes, and back to their row order.

Only this package tells values that can be inspected from traced ones.
"""
