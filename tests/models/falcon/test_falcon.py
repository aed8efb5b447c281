from tests.models.suite import Decoder


class TestFalcon(Decoder):
    model_type = "falcon"
    # It declares nothing, and passes the weights of `sdpa` attention up by hand.
