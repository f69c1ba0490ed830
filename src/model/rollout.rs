//! What a rollout must keep: the version skew policies of Kubernetes and etcd, and etcd's quorum.

use super::Invalid;
use crate::text::quoted;

/// How many minor versions a kubelet may be behind the API servers.
const KUBELET_LAG: u32 = 3;
/// Each minor version of etcd 3, with the first patch release that its makers say the next minor version can follow.
const ETCD_FIRST_SAFE: [(u32, u32); 2] = [(5, 26), (6, 11)];

/// The 34 of `v1.34.3`.
pub fn minor(version: &str) -> Result<u32, Invalid> {
    let minor =
        version.trim_start_matches('v').strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok());
    minor.ok_or_else(|| Invalid(format!("{} is no version of Kubernetes", quoted(version))))
}

/// Whether a control plane may go from one minor version to another.
pub fn check_step(from: u32, to: u32) -> Result<(), Invalid> {
    match to.checked_sub(from) {
        Some(0 | 1) => Ok(()),
        Some(_) => {
            Err(Invalid(format!("Kubernetes goes one minor version at a time; upgrade to v1.{} first", from + 1)))
        }
        None => Err(Invalid(format!("Kubernetes cannot go back from v1.{from} to v1.{to}; restore a backup instead"))),
    }
}

/// Whether a member of etcd may go from one version, such as `3.5.16`, to another.
pub fn check_etcd_step(from: &str, to: &str) -> Result<(), Invalid> {
    let (minor, patch) = etcd_numbers(from)?;
    let first_safe = ETCD_FIRST_SAFE.iter().find(|(listed, _)| *listed == minor).map_or(0, |(_, patch)| *patch);
    let advice = match etcd_numbers(to)?.0.checked_sub(minor) {
        Some(0) => return Ok(()),
        Some(1) if patch >= first_safe => return Ok(()),
        Some(_) if patch < first_safe => format!("upgrade first to an image with etcd 3.{minor}.{first_safe} or later"),
        Some(_) => format!("upgrade first to an image with etcd 3.{}", minor + 1),
        None => "restore a backup instead".into(),
    };
    Err(Invalid(format!("etcd cannot go from {from} to {to}; {advice}")))
}

/// The 5 and the 16 of `3.5.16`.
pub fn etcd_numbers(version: &str) -> Result<(u32, u32), Invalid> {
    let numbers = version.strip_prefix("3.").and_then(|rest| rest.split_once('.'));
    let numbers = numbers.and_then(|(minor, patch)| minor.parse().ok().zip(patch.parse().ok()));
    numbers.ok_or_else(|| Invalid(format!("{} is no version of etcd", quoted(version))))
}

pub fn check_kubelet(kubelet: u32, api_server: u32) -> Result<(), Invalid> {
    let first = match api_server.checked_sub(kubelet) {
        Some(..=KUBELET_LAG) => return Ok(()),
        Some(_) => "workers",
        None => "control planes",
    };
    Err(Invalid(format!(
        "a kubelet of v1.{kubelet} cannot serve an API server of v1.{api_server}; upgrade the {first} first"
    )))
}

/// Whether one of etcd's `voters` may reboot while so many of the others answer. A single one has no choice.
pub fn check_quorum(name: &str, voters: usize, others_up: usize) -> Result<(), String> {
    if voters == 1 || 2 * others_up > voters {
        return Ok(());
    }
    Err(format!(
        "etcd would lose quorum while {name} reboots, with {others_up} of {voters} members left; \
         bring back the control planes that are down, or add one"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_stay_within_the_skew_policy() {
        assert_eq!(
            ["v1.34.3", "1.9.0-rc.1", "v2.0.0", ""].map(|text| minor(text).ok()),
            [Some(34), Some(9), None, None]
        );
        assert_eq!([32, 33, 34, 35].map(|to| check_step(33, to).is_ok()), [false, true, true, false]);
        assert_eq!([30, 31, 34, 35].map(|kubelet| check_kubelet(kubelet, 34).is_ok()), [false, true, true, false]);
    }

    #[test]
    fn etcd_goes_one_minor_version_at_a_time_and_from_a_safe_patch_release() {
        for (from, to) in [("3.5.16", "3.5.37"), ("3.6.18", "3.6.4"), ("3.5.26", "3.6.0"), ("3.7.0", "3.8.0")] {
            check_etcd_step(from, to).unwrap();
        }
        for (from, to, advice) in [
            ("3.5.25", "3.6.18", "etcd 3.5.26 or later"),
            ("3.6.10", "3.7.5", "etcd 3.6.11 or later"),
            ("3.5.37", "3.7.5", "an image with etcd 3.6"),
            ("3.7.5", "3.6.18", "restore a backup"),
            ("3.7", "3.7.5", "no version of etcd"),
        ] {
            assert!(check_etcd_step(from, to).unwrap_err().0.contains(advice), "{from} to {to}");
        }
    }

    #[test]
    fn a_member_reboots_only_while_the_others_are_a_majority() {
        let may = |(voters, others_up)| check_quorum("it", voters, others_up).is_ok();
        assert_eq!([(1, 0), (3, 2), (4, 3), (5, 3)].map(may), [true; 4]);
        assert_eq!([(2, 1), (3, 1), (4, 2), (5, 2)].map(may), [false; 4]);
    }
}
