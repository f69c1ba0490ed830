//! Times, as people type and read them.

use std::time::{Duration, SystemTime};

use cairn_api::read_logs_request::Since;
use cairn_model::Invalid;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

const DAY: u32 = 24 * 3600;
const UNITS: [(char, u32); 4] = [('s', 1), ('m', 60), ('h', 3600), ('d', DAY)];
const MAX_DAYS: u32 = 3650;

/// A lifetime, such as `90m` or `30d`.
pub fn span(text: &str) -> Result<Duration, Invalid> {
    let wrong = || Invalid(format!("give a time from 1s to {MAX_DAYS}d, such as 90m, 12h or 30d"));
    let seconds = seconds(text).filter(|seconds| (1..=MAX_DAYS * DAY).contains(seconds)).ok_or_else(wrong)?;
    Ok(Duration::from_secs(seconds.into()))
}

/// What `--since` takes. A span is left for the node to count on its own clock.
pub fn since(text: &str) -> Result<Since, Invalid> {
    let micros = |time: OffsetDateTime| time.unix_timestamp() * 1_000_000 + i64::from(time.microsecond());
    let wrong = || Invalid("give a span such as 30s, 10m, 2h or 1d, or a time such as 2026-01-31T08:00:00Z".into());
    seconds(text).map(Since::LastSeconds).or(written(text).map(micros).map(Since::SinceMicros)).ok_or_else(wrong)
}

/// Like [`since`], in Unix seconds by this machine's clock.
pub fn moment(text: &str) -> Result<i64, Invalid> {
    Ok(match since(text)? {
        Since::LastSeconds(seconds) => now() - i64::from(seconds),
        Since::SinceMicros(micros) => micros.div_euclid(1_000_000),
    })
}

/// What `--at` takes. It alone reads a bare number, which elsewhere would be a span without its unit.
pub fn at(text: &str) -> Result<SystemTime, Invalid> {
    let time = written(text).or_else(|| OffsetDateTime::from_unix_timestamp(text.trim().parse().ok()?).ok());
    let seconds = time.and_then(|time| time.unix_timestamp().try_into().ok());
    let time = seconds.map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
    time.ok_or_else(|| Invalid("give a time from 1970 on, as 2026-03-17T22:34:05Z, 2026-03-17 or Unix seconds".into()))
}

fn seconds(text: &str) -> Option<u32> {
    UNITS.iter().find_map(|(unit, seconds)| text.trim().strip_suffix(*unit)?.parse::<u32>().ok()?.checked_mul(*seconds))
}

/// RFC 3339, or a day from its start in UTC.
fn written(text: &str) -> Option<OffsetDateTime> {
    let text = text.trim();
    let time_of_day = if text.contains(':') { "" } else { "T00:00:00Z" };
    OffsetDateTime::parse(&format!("{text}{time_of_day}"), &Rfc3339).ok()
}

/// Unix seconds.
pub fn now() -> i64 {
    OffsetDateTime::now_utc().unix_timestamp()
}

/// Unix seconds in RFC 3339, which ends with the year 9999.
pub fn date(seconds: i64) -> Option<String> {
    OffsetDateTime::from_unix_timestamp(seconds).ok()?.format(&Rfc3339).ok()
}

pub fn show(seconds: i64) -> String {
    date(seconds).unwrap_or_else(|| seconds.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_reads_a_time_alike_and_only_at_reads_a_number() {
        for text in ["1970-01-02", " 1970-01-02T01:00:00+01:00 "] {
            assert_eq!(moment(text).unwrap(), 86_400);
            assert_eq!(at(text), at("86400"));
        }
        assert_eq!(since("0s"), Ok(Since::LastSeconds(0)));
        assert!(since("30").is_err() && since("99999999d").is_err() && span("0s").is_err());
    }
}
