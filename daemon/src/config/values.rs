//! Values that read the same in a flag and in the config file.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use outgate_common::duration::parse_duration;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// The config file's version, which can only be the one that we read.
#[derive(Clone)]
pub(super) struct Version;

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)?.as_str() {
            "1" | "1.0" => Ok(Self),
            other => Err(Error::custom(format!("this Outgate reads version 1, not {other}"))),
        }
    }
}

/// `ADDR[:PORT]`.
#[derive(Clone)]
pub(super) struct Resolver(pub(super) SocketAddr);

impl FromStr for Resolver {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = text.trim_matches(['[', ']']).parse().map(|ip: IpAddr| (ip, 53).into());
        let address = bare.or_else(|_| text.parse());
        address.map(Self).map_err(|_| format!("{text:?} is not ADDR[:PORT], as in 192.0.2.53"))
    }
}

/// Bytes.
#[derive(Clone)]
pub(super) struct Size(pub(super) u64);

impl FromStr for Size {
    type Err = outgate_policy::InvalidSize;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        outgate_policy::parse_size(text).map(Self)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(Error::custom)
    }
}

/// A length of time.
#[derive(Clone)]
pub(super) struct Span(pub(super) Duration);

impl FromStr for Span {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_duration(text).map(Self)
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(Error::custom)
    }
}

#[derive(Clone, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum LogFormat {
    Text,
    Json,
}

/// Reads a number, in quotes or not.
pub(super) fn number<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    let parse = |text: String| {
        text.parse().map_err(|error| Error::custom(format!("cannot use {text:?} here: {error}")))
    };
    Option::deserialize(deserializer)?.map(parse).transpose()
}

/// Reads a YAML list, or items between commas as in the environment.
pub(super) fn list<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    deserializer.deserialize_any(List(PhantomData))
}

struct List<T>(PhantomData<T>);

impl<'de, T: FromStr<Err: Display>> Visitor<'de> for List<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_unit<E>(self) -> Result<Vec<T>, E> {
        Ok(Vec::new())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
        text.split(',').map(|item| item.trim().parse().map_err(E::custom)).collect()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element::<String>()? {
            list.push(item.parse().map_err(Error::custom)?);
        }
        Ok(list)
    }
}

/// What the proxy is asked to connect to.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ProxyBy {
    Address,
    Name,
}
