from argparse import ArgumentParser

from modularl_td3.internals.argparse import accept_negative_numbers, flags_of


def test_a_parser_lists_its_flags_and_takes_a_negative_exponent():
    parser = ArgumentParser(add_help=False)
    parser.add_argument_group().add_argument("--low", type=float)
    accept_negative_numbers(parser)
    assert (flags_of(parser), parser.parse_args(["--low", "-1e3"]).low) == (["--low"], -1000)
