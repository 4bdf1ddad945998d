"""A user's recipe that names its loss, and so imports no torch."""

import modularl_td3 as td3


class Light(td3.TD3Recipe):
    weight: float = td3.setting(0.5, "100% of the actor's loss is scaled by it", most=1)

    loss = "tests.recipes.own:Reporting"
