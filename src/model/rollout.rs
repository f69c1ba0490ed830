//! What a rollout must keep: Kubernetes' version skew policy, and etcd's quorum.

use super::Invalid;
use crate::text::quoted;

/// How many minor versions a kubelet may be behind the API servers.
const KUBELET_LAG: u32 = 3;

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
    fn a_member_reboots_only_while_the_others_are_a_majority() {
        let may = |(voters, others_up)| check_quorum("it", voters, others_up).is_ok();
        assert_eq!([(1, 0), (3, 2), (4, 3), (5, 3)].map(may), [true; 4]);
        assert_eq!([(2, 1), (3, 1), (4, 2), (5, 2)].map(may), [false; 4]);
    }
}
