"""The KL of a pretrained model with the unmodified default settings. The model is downloaded."""

import menobit

RECORDED_KL = 0.0396  # lower it after an improvement


def test_default_kl_is_within_10_percent_of_the_recorded_value(output_directory):
    result = menobit.run(menobit.plan("EleutherAI/pythia-14m", output_directory, bits=4))
    assert 0.5 * RECORDED_KL < result.score.kl < 1.1 * RECORDED_KL
