//! Times, as people type and read them.

use std::time::Duration;

use cairn_model::Invalid;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

const UNITS: [(char, u64); 4] = [('s', 1), ('m', 60), ('h', 3600), ('d', 24 * 3600)];
const MAX_DAYS: u64 = 3650;

/// Such as `90m` or `30d`.
pub fn span(text: &str) -> Result<Duration, Invalid> {
    let seconds = UNITS
        .iter()
        .find_map(|(unit, seconds)| text.trim().strip_suffix(*unit)?.parse::<u64>().ok()?.checked_mul(*seconds));
    let wrong = || Invalid(format!("give a time from 1s to {MAX_DAYS}d, such as 90m, 12h or 30d"));
    seconds.filter(|seconds| (1..=MAX_DAYS * 24 * 3600).contains(seconds)).map(Duration::from_secs).ok_or_else(wrong)
}

/// A moment in RFC 3339, or a span before now.
pub fn moment(text: &str) -> Result<OffsetDateTime, Invalid> {
    let ago = || span(text).map(|span| OffsetDateTime::now_utc() - span);
    let wrong = |_| Invalid("give a time such as 12h or 30d, or a moment such as 2030-01-31T08:00:00Z".into());
    OffsetDateTime::parse(text.trim(), &Rfc3339).or_else(|_| ago()).map_err(wrong)
}

/// Unix seconds.
pub fn now() -> i64 {
    OffsetDateTime::now_utc().unix_timestamp()
}

pub fn show(seconds: i64) -> String {
    let shown = OffsetDateTime::from_unix_timestamp(seconds).ok().and_then(|time| time.format(&Rfc3339).ok());
    shown.unwrap_or_else(|| seconds.to_string())
}
