name: sum
terms: ???                # such as [{name: cross_entropy}, {name: bce, weight: 0.5}]
