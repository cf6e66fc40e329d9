"""Parsing of tokens and addresses, and key derivation."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p.address import Address, parse_address
from p2p.auth.token import PREFIX, Token
from p2p.errors import P2pError

SECRET = "a secret of more than twenty characters"
LOOPBACK = Address("127.0.0.1", 0)
hosts = st.one_of(
    st.ip_addresses().map(str).filter(lambda ip: "%" not in ip), st.from_regex(r"[a-z][a-z0-9.-]{0,20}", fullmatch=True)
)
addresses = st.builds(Address, hosts, st.integers(0, 65534))


@given(st.text(min_size=1), st.lists(addresses, max_size=8))
def test_token_round_trip(secret, hints):
    token = Token(secret + "x" * 20, tuple(hints))
    text = token.serialize()
    assert Token.parse(text) == Token.parse(f' "{text[:25]}\r\n{text[25:]}"\n') == token


@given(st.integers(20, 70))
def test_truncated_token_is_refused(length):
    with pytest.raises(P2pError, match="cut short"):
        Token.parse(Token(SECRET, (Address("10.0.0.1", 9470),)).serialize()[:length])


@given(st.one_of(st.text(), st.text().map(PREFIX.__add__)))
def test_parse_arbitrary_token_text(text):
    with contextlib.suppress(P2pError):
        assert len(Token.parse(text).secret) >= 20


def test_key_derivation_inputs():
    assert Token(SECRET).derive_key("a") == Token(SECRET, (LOOPBACK,)).derive_key("a")
    assert len({Token(SECRET).derive_key("a"), Token(SECRET).derive_key("b"), Token(SECRET + "!").derive_key("a")}) == 3
    assert SECRET not in repr(Token(SECRET))


@given(addresses, st.text())
def test_parse_address(address, text):
    assert parse_address(f" {address} ", 1) == address
    with contextlib.suppress(P2pError):
        assert 0 <= parse_address(text, 1).port < 65535
