//! The feature gates and APIs in which Kubernetes' minor versions differ.
//!
//! The facts are from each version's `pkg/features` and `pkg/apis`, up to 1.37. A later one is taken to be like that.

use std::ops::RangeInclusive;

use super::arguments::{Arguments, FEATURE_GATES, entries};
use super::{is_listed, values};
use crate::text::quoted;

const RUNTIME_CONFIG: &str = "runtime-config";
const LATEST: u32 = u32::MAX;
type Minors = RangeInclusive<u32>;

/// Gates that these versions do not know.
const UNKNOWN_GATES: &[(Minors, &str)] = &[(
    0..=33,
    "ContainerRestartRules DRAConsumableCapacity DRADeviceBindingConditions DRAExtendedResource EnvFiles \
     HostnameOverride InPlacePodVerticalScalingExclusiveMemory RelaxedServiceNameValidation",
)];

/// Gates that cannot be off, since they are locked, or one that the owner cannot turn off depends on them.
const FIXED_GATES: &[(Minors, &str)] = &[
    (
        35..=LATEST,
        "ImageMaximumGCAge InPlacePodVerticalScaling JobManagedBy MatchLabelKeysInPodTopologySpread \
         PreferSameTrafficDistribution SupplementalGroupsPolicy UserNamespacesSupport",
    ),
    (
        36..=LATEST,
        "ContainerRestartRules DRAResourceClaimDeviceStatus ImageVolume KubeletPSI MutableCSINodeAllocatableCount \
         PodLevelResources ResourceHealthStatus",
    ),
    (
        37..=LATEST,
        "DRADeviceTaints DRAExtendedResource DRAPrioritizedList HPAConfigurableTolerance \
         HostnameOverride RelaxedServiceNameValidation",
    ),
];

/// Where a gate that a rule here asks about is on by default.
const DEFAULT_GATES: &[(Minors, &str)] = &[
    (0..=LATEST, "DRAResourceClaimDeviceStatus"),
    (36..=LATEST, "CustomCPUCFSQuotaPeriod DRADeviceBindingConditions"),
    (37..=LATEST, "ClusterTrustBundle ClusterTrustBundleProjection"),
];

/// From this version on, a program exits if the first of a pair is on and the second is off.
const DEPENDENCIES_SINCE: u32 = 35;
const DEPENDENCIES: [(&str, &str); 2] =
    [(PROJECTION, TRUST_BUNDLE), ("DRADeviceBindingConditions", "DRAResourceClaimDeviceStatus")];
const PROJECTION: &str = "ClusterTrustBundleProjection";
const TRUST_BUNDLE: &str = "ClusterTrustBundle";

pub const API_LEVELS: &str = "api/all api/ga api/beta api/alpha";

/// Groups, with the versions that the API server knows of each. It exits on any other.
const API_VERSIONS: &[(Minors, &str, &str)] = &[
    (
        0..=LATEST,
        "admission.k8s.io apiextensions.k8s.io apiregistration.k8s.io authorization.k8s.io batch discovery.k8s.io \
         events.k8s.io networking.k8s.io policy scheduling.k8s.io",
        "v1 v1beta1",
    ),
    (
        0..=LATEST,
        "admissionregistration.k8s.io authentication.k8s.io certificates.k8s.io node.k8s.io \
         rbac.authorization.k8s.io storage.k8s.io",
        "v1 v1beta1 v1alpha1",
    ),
    (0..=LATEST, "imagepolicy.k8s.io internal.apiserver.k8s.io", "v1alpha1"),
    (0..=LATEST, "apps", "v1 v1beta1 v1beta2"),
    (0..=LATEST, "autoscaling", "v1 v2"),
    (0..=35, "autoscaling", "v2beta1 v2beta2"),
    (0..=LATEST, "coordination.k8s.io", "v1 v1beta1 v1alpha2"),
    (0..=LATEST, "extensions", "v1beta1"),
    (0..=LATEST, "flowcontrol.apiserver.k8s.io", "v1 v1beta1 v1beta2 v1beta3"),
    (37..=LATEST, "lifecycle.k8s.io", "v1alpha1"),
    (0..=33, "networking.k8s.io", "v1alpha1"),
    (0..=LATEST, "resource.k8s.io", "v1beta1 v1beta2 v1alpha3"),
    (34..=LATEST, "resource.k8s.io", "v1"),
    (0..=35, "scheduling.k8s.io", "v1alpha1"),
    (36..=36, "scheduling.k8s.io", "v1alpha2"),
    (37..=LATEST, "scheduling.k8s.io", "v1alpha3"),
    (0..=34, "storagemigration.k8s.io", "v1alpha1"),
    (35..=LATEST, "storagemigration.k8s.io", "v1beta1"),
    (37..=LATEST, "storagemigration.k8s.io", "v1"),
];

const MUTATING_POLICIES: &str = "mutatingadmissionpolicies mutatingadmissionpolicybindings";

/// A gate, the versions of which it needs one, and the resources that it needs of it. Those APIs are off by default,
/// and without them the API server or the scheduler waits for ever, or the gate does nothing.
const GATED_APIS: &[(Minors, &str, &[&str], &str)] = &[
    (0..=33, "MutatingAdmissionPolicy", &["admissionregistration.k8s.io/v1alpha1"], MUTATING_POLICIES),
    (34..=35, "MutatingAdmissionPolicy", &["admissionregistration.k8s.io/v1beta1"], MUTATING_POLICIES),
    (0..=36, TRUST_BUNDLE, &["certificates.k8s.io/v1beta1", "certificates.k8s.io/v1alpha1"], "clustertrustbundles"),
    (0..=34, "DRADeviceTaints", &["resource.k8s.io/v1alpha3"], "devicetaintrules"),
    (0..=34, "StorageVersionMigrator", &["storagemigration.k8s.io/v1alpha1"], "storageversionmigrations"),
    (35..=36, "StorageVersionMigrator", &["storagemigration.k8s.io/v1beta1"], "storageversionmigrations"),
];

/// One program's arguments, as a minor version of Kubernetes reads them.
#[derive(Clone, Copy)]
pub struct Features<'a> {
    pub arguments: &'a Arguments,
    pub minor: u32,
}

impl Features<'_> {
    pub fn check_gates(&self) -> Result<(), String> {
        let minor = self.minor;
        for (gate, _) in entries(self.arguments, FEATURE_GATES).filter_map(|entry| entry.split_once('=')) {
            if self.lists(UNKNOWN_GATES, gate) {
                return Err(format!("Kubernetes 1.{minor} has no gate {gate}; leave it out"));
            }
            if self.lists(FIXED_GATES, gate) && !self.is_on(gate) {
                return Err(format!("Kubernetes 1.{minor} cannot turn the gate {gate} off; leave it out"));
            }
        }
        let is_unmet = |(gate, needed): &(&str, &str)| self.is_on(gate) && !self.is_on(needed);
        match DEPENDENCIES.into_iter().find(is_unmet).filter(|_| minor >= DEPENDENCIES_SINCE) {
            Some((gate, needed)) => Err(format!("the gate {gate} needs {needed}; turn both on, or both off")),
            None => Ok(()),
        }
    }

    /// For the API server.
    pub fn check_apis(&self) -> Result<(), String> {
        let apis = entries(self.arguments, RUNTIME_CONFIG).map(|entry| entry.trim_end_matches("=true"));
        let apis: Vec<_> = apis.collect();
        if let Some(api) = apis.iter().find(|api| !self.is_api(api)) {
            let (minor, api) = (self.minor, quoted(api));
            return Err(format!("{RUNTIME_CONFIG}: Kubernetes 1.{minor} has no API {api}; write GROUP/VERSION=true"));
        }
        for (_, gate, versions, resources) in GATED_APIS.iter().filter(|row| row.0.contains(&self.minor)) {
            let is_served = |version: &str| resources.split(' ').all(|resource| turns_on(&apis, version, resource));
            if self.is_on(gate) && !versions.iter().copied().any(is_served) {
                return Err(format!("the gate {gate} needs its API; add \"{}=true\" to {RUNTIME_CONFIG}", versions[0]));
            }
        }
        Ok(())
    }

    pub fn check_projection(&self, api_server: Self) -> Result<(), String> {
        if self.is_on(PROJECTION) && !api_server.is_on(TRUST_BUNDLE) {
            return Err(format!(
                "the gate {PROJECTION} needs the API server's gate {TRUST_BUNDLE}; turn both on or off"
            ));
        }
        Ok(())
    }

    /// The last mention counts.
    pub fn is_on(&self, gate: &str) -> bool {
        let entries = entries(self.arguments, FEATURE_GATES);
        let mut mentions = entries.filter_map(|entry| entry.strip_prefix(gate)?.strip_prefix('='));
        mentions.next_back().and_then(values::switch).unwrap_or_else(|| self.lists(DEFAULT_GATES, gate))
    }

    /// A level such as `api/beta`, `GROUP/VERSION` or `GROUP/VERSION/RESOURCE`.
    fn is_api(&self, key: &str) -> bool {
        let is_version = |group, version| {
            let mut known = API_VERSIONS.iter().filter(|row| row.0.contains(&self.minor));
            known.any(|(_, groups, versions)| is_listed(groups, group) && is_listed(versions, version))
        };
        match key.split('/').collect::<Vec<_>>()[..] {
            ["v1", ..] | ["api", "v1", ..] => true,
            [group, version] => is_listed(API_LEVELS, key) || is_version(group, version),
            [group, version, resource] => is_version(group, version) && resource == resource.to_lowercase(),
            _ => false,
        }
    }

    fn lists(&self, table: &[(Minors, &str)], gate: &str) -> bool {
        table.iter().any(|(minors, gates)| minors.contains(&self.minor) && is_listed(gates, gate))
    }
}

fn turns_on(apis: &[&str], version: &str, resource: &str) -> bool {
    let level = if version.contains("alpha") { "api/alpha" } else { "api/beta" };
    ["api/all", level, version, &format!("{version}/{resource}")].iter().any(|key| apis.contains(key))
}
