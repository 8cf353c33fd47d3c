"""Models that predict a speaker's traits (section 5.2 of the paper). Their input has no names and no speaker tags."""

from phmr.models.spec import ModelSpec

PREDICTORS = {
    "prm": ModelSpec(f"{__name__}.prm:PrmPredictor", "PRM", seconds=0.0007),
    "pretrained": ModelSpec(f"{__name__}.pretrained:PretrainedPredictor", "Pretrained", "evidence", (), 0.0002),
    "profile": ModelSpec(f"{__name__}.profile:ProfilePredictor", "Profile", "parts", (), 0.0002),
}
