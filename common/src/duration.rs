//! Durations as people type them.

use std::time::Duration;

/// Reads `90`, `1.5s`, `500ms`, `10m`, `1h30m` or `2d`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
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
            _ => return Err(EXPECTED),
        };
        seconds += number.parse::<f64>().map_err(|_| EXPECTED)? * scale;
        if tail.is_empty() {
            return Duration::try_from_secs_f64(seconds).map_err(|_| "that is too long");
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
        for text in ["", "s", "-1s", "1h30", "1.2.3s", "1w"] {
            assert!(parse_duration(text).unwrap_err().starts_with("expected a duration"), "{text}");
        }
        assert_eq!(parse_duration("99999999999999999999999d"), Err("that is too long"));
    }
}
