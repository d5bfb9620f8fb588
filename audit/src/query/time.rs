//! The times that people give to `--since` and `--until`.

use std::str::FromStr;

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::Offset;
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};

/// One end of a span of time, as it was typed.
#[derive(Clone, Copy, Debug)]
pub enum TimeBound {
    /// A date, with or without a time.
    At(Timestamp),
    /// So long before now.
    Ago(SignedDuration),
    /// A time of day in UTC.
    Clock(Time),
}

impl TimeBound {
    /// The moments that `since` and `until` mean.
    ///
    /// A time of day that is still to come means yesterday's. The exception is an `until` that would
    /// then precede `since`, so that 10:00 to 11:00 can be asked for at half past ten.
    pub fn resolve(
        since: Option<Self>,
        until: Option<Self>,
        now: Timestamp,
    ) -> (Option<Timestamp>, Option<Timestamp>) {
        let since = since.map(|since| since.latest(now));
        let until = until.map(|until| match (until, until.latest(now)) {
            (Self::Clock(time), past) if since.is_some_and(|since| past <= since) => {
                today(time, now)
            }
            (_, moment) => moment,
        });
        (since, until)
    }

    fn latest(self, now: Timestamp) -> Timestamp {
        let before = |moment: Timestamp, span| moment.checked_sub(span).unwrap_or(Timestamp::MIN);
        match self {
            Self::At(moment) => moment,
            Self::Ago(span) => before(now, span),
            Self::Clock(time) if today(time, now) <= now => today(time, now),
            Self::Clock(time) => before(today(time, now), SignedDuration::from_hours(24)),
        }
    }
}

impl FromStr for TimeBound {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Our own output has this word after a date or a time.
        let words = text.split_whitespace().filter(|word| !word.eq_ignore_ascii_case("UTC"));
        let text = Vec::from_iter(words).join(" ");
        let at = || text.parse().ok().or_else(|| Offset::UTC.to_timestamp(date_time(&text)?).ok());
        let ago = || {
            let span = text.parse::<Span>().ok()?.abs();
            let span = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
            Timestamp::UNIX_EPOCH.checked_sub(span).ok().map(|_| Self::Ago(span))
        };
        // A span may be written with colons too, so the time of day is tried before it.
        let bound = at().map(Self::At).or_else(|| clock(&text).map(Self::Clock));
        bound.or_else(|| ago().filter(|_| !text.contains(':') || text.ends_with("ago"))).ok_or(
            "expected a duration such as 10m or 7d, a time of day such as 10:03, a date such as \
             2026-12-25, or both; times are UTC",
        )
    }
}

fn date_time(text: &str) -> Option<DateTime> {
    text.parse().ok().or_else(|| {
        let (date, time) = text.split_once([' ', 'T'])?;
        Some(date.parse::<Date>().ok()?.to_datetime(clock(time)?))
    })
}

fn clock(text: &str) -> Option<Time> {
    let text = text.trim_end_matches(['Z', 'z']).replace(' ', "");
    let formats = ["%H:%M", "%H:%M:%S%.f", "%I%p", "%I:%M%p", "%I:%M:%S%p"];
    formats.into_iter().find_map(|format| Time::strptime(format, &text).ok())
}

fn today(time: Time, now: Timestamp) -> Timestamp {
    Offset::UTC.to_timestamp(Offset::UTC.to_datetime(now).date().to_datetime(time)).unwrap_or(now)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(since: &str, until: Option<&str>) -> (String, Option<String>) {
        let bound = |text: &str| text.parse().unwrap_or_else(|error| panic!("{text}: {error}"));
        let now = "2026-12-25T10:30:00Z".parse().unwrap();
        let (since, until) = TimeBound::resolve(Some(bound(since)), until.map(bound), now);
        (since.unwrap().to_string(), until.map(|until| until.to_string()))
    }

    #[test]
    fn since_takes_durations_times_of_day_and_dates() {
        for (text, expected) in [
            ("90s", "2026-12-25T10:28:30Z"),
            ("2h30m", "2026-12-25T08:00:00Z"),
            ("7d", "2026-12-18T10:30:00Z"),
            ("1 hour ago", "2026-12-25T09:30:00Z"),
            ("10:03", "2026-12-25T10:03:00Z"),
            ("9:05", "2026-12-25T09:05:00Z"),
            ("10:03:15", "2026-12-25T10:03:15Z"),
            ("10:03:15.25Z", "2026-12-25T10:03:15.25Z"),
            ("10:30:00 UTC", "2026-12-25T10:30:00Z"),
            ("10:31", "2026-12-24T10:31:00Z"),
            ("9am", "2026-12-25T09:00:00Z"),
            ("3:05 PM", "2026-12-24T15:05:00Z"),
            ("2026-12-01", "2026-12-01T00:00:00Z"),
            ("2026-12-01 UTC", "2026-12-01T00:00:00Z"),
            ("2026-12-01 UTC\n08:15:03", "2026-12-01T08:15:03Z"),
            ("2026-12-01 08:15:03 UTC", "2026-12-01T08:15:03Z"),
            ("2026-12-01 8:15", "2026-12-01T08:15:00Z"),
            ("2026-12-01T08:15:00+02:00", "2026-12-01T06:15:00Z"),
        ] {
            assert_eq!(resolved(text, None).0, expected, "{text}");
        }
        for text in ["", "10", "soon", "2026-13-01", "7000000d", "25:00", "10:61", "25:00:00"] {
            let error = text.parse::<TimeBound>().unwrap_err();
            assert!(error.starts_with("expected a duration"), "{text}");
        }
    }

    #[test]
    fn until_is_yesterdays_unless_that_precedes_since() {
        for (since, until, expected) in [
            ("10:00", "10:15", "2026-12-25T10:15:00Z"),
            ("10:00", "11:00", "2026-12-25T11:00:00Z"),
            ("22:00", "23:00", "2026-12-24T23:00:00Z"),
            ("23:00", "1:00", "2026-12-25T01:00:00Z"),
            ("10:00", "9:00", "2026-12-25T09:00:00Z"),
        ] {
            assert_eq!(resolved(since, Some(until)).1.unwrap(), expected, "{since} to {until}");
        }
    }
}
