//! Values that read the same in a flag and in the config file.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, bail};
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
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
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

pub(crate) fn parse_label(text: &str) -> anyhow::Result<(String, String)> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    let (key, value) = pair.context("expected KEY=VALUE, as in team=data")?;
    Ok((key.into(), value.into()))
}

/// Reads `90`, `1.5s`, `500ms`, `10m`, `1h30m` or `2d`. A bare number is seconds.
pub(crate) fn parse_duration(text: &str) -> anyhow::Result<Duration> {
    const EXPECTED: &str = "expected a duration such as 30s, 10m, 1h30m or 2d";
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let text = text.trim();
    let (mut rest, mut seconds) = (text, 0.0);
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c)).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let scale = match unit.trim() {
            "" if number == text => 1.0,
            "ms" => 0.001,
            "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            "d" => 86_400.0,
            _ => bail!(EXPECTED),
        };
        seconds += number.parse::<f64>().ok().context(EXPECTED)? * scale;
        if tail.is_empty() {
            return Duration::try_from_secs_f64(seconds).ok().context("that is too long");
        }
        rest = tail;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_add_up_their_parts() {
        for (text, millis) in [
            ("90", 90_000),
            ("1.5s", 1500),
            ("250ms", 250),
            ("1h 30m", 5_400_000),
            ("1d", 86_400_000),
        ] {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_millis(millis), "{text}");
        }
        for text in ["", "s", "-1s", "1h30", "1.2.3s", "1w", "99999999999999999999999d"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
