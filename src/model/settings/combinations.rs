//! Arguments that are each valid, and together stop Kubernetes' programs. Every value has its type by now.

use super::arguments::{Arguments, FEATURE_GATES, RUNTIME_CONFIG};
use super::values::{self, MILLISECOND};
use super::{allowed, is_listed};

/// Go's HTTP/2 server does not start under TLS 1.2 without one of these.
const HTTP2_CIPHERS: &str = "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256 TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256";
const DEFAULT_IMAGE_GC_LOW: i64 = 80;
const DEFAULT_IMAGE_GC_HIGH: i64 = 85;
const DEFAULT_QUOTA_PERIOD: f64 = 100.0 * MILLISECOND;

pub fn check_api_server(arguments: &Arguments) -> Result<(), String> {
    check_ciphers(arguments)?;
    let is_zero = |name| get(arguments, name) == "0";
    if is_zero("max-requests-inflight") && is_zero("max-mutating-requests-inflight") {
        return Err("max-requests-inflight and max-mutating-requests-inflight cannot both be 0".into());
    }
    let apis: Vec<_> = entries(arguments, RUNTIME_CONFIG).map(|entry| entry.trim_end_matches("=true")).collect();
    if let Some(api) = apis.iter().find(|api| !is_api(api)) {
        return Err(format!("{RUNTIME_CONFIG}: Kubernetes has no API {api:.80?}; write GROUP/VERSION=true"));
    }
    for (gate, versions, resources) in allowed::GATED_APIS {
        let is_served = |version: &str| resources.split(' ').all(|resource| turns_on(&apis, version, resource));
        if is_on(arguments, gate) && !versions.iter().copied().any(is_served) {
            return Err(format!("the gate {gate} needs its API; add \"{}=true\" to {RUNTIME_CONFIG}", versions[0]));
        }
    }
    check_projection(arguments, arguments)
}

pub fn check_kubelet(arguments: &Arguments, api_server: &Arguments) -> Result<(), String> {
    check_ciphers(arguments)?;
    let low = get(arguments, "image-gc-low-threshold").parse().unwrap_or(DEFAULT_IMAGE_GC_LOW);
    let high = get(arguments, "image-gc-high-threshold").parse().unwrap_or(DEFAULT_IMAGE_GC_HIGH);
    if low >= high {
        return Err(format!("image-gc-low-threshold ({low}) must be below image-gc-high-threshold ({high})"));
    }
    let has_grace =
        |signal| entries(arguments, "eviction-soft-grace-period").any(|entry| entry.split('=').next() == Some(signal));
    // The kubelet drops a threshold of 0% or 100%.
    let thresholds = entries(arguments, "eviction-soft").filter_map(|entry| entry.split_once('<'));
    let mut signals = thresholds.filter(|(_, level)| !["0%", "100%"].contains(level)).map(|(signal, _)| signal);
    if let Some(signal) = signals.find(|signal| !has_grace(*signal)) {
        return Err(format!("eviction-soft needs an eviction-soft-grace-period, such as \"{signal}=1m\""));
    }
    let period = values::seconds(get(arguments, "cpu-cfs-quota-period"));
    if period.is_some_and(|period| period != DEFAULT_QUOTA_PERIOD) && !is_on(arguments, "CustomCPUCFSQuotaPeriod") {
        return Err(format!("cpu-cfs-quota-period needs \"CustomCPUCFSQuotaPeriod=true\" in {FEATURE_GATES}"));
    }
    if get(arguments, "registry-burst") == "0" && get(arguments, "registry-qps") != "0" {
        return Err("a registry-burst of 0 lets no image be pulled; for no limit, set registry-qps to 0".into());
    }
    check_projection(arguments, api_server)
}

fn check_ciphers(arguments: &Arguments) -> Result<(), String> {
    let matters = arguments.contains_key("tls-cipher-suites") && get(arguments, "tls-min-version") != "VersionTLS13";
    if matters && !entries(arguments, "tls-cipher-suites").any(|suite| is_listed(HTTP2_CIPHERS, suite)) {
        return Err(format!("tls-cipher-suites needs one of these for HTTP/2: {HTTP2_CIPHERS}"));
    }
    Ok(())
}

fn check_projection(arguments: &Arguments, api_server: &Arguments) -> Result<(), String> {
    if is_on(arguments, "ClusterTrustBundleProjection") && !is_on(api_server, "ClusterTrustBundle") {
        return Err("the gate ClusterTrustBundleProjection needs the API server's gate ClusterTrustBundle".into());
    }
    Ok(())
}

/// A level such as `api/beta`, `GROUP/VERSION` or `GROUP/VERSION/RESOURCE`.
fn is_api(key: &str) -> bool {
    let is_version = |group, version| {
        allowed::API_VERSIONS.iter().any(|(groups, versions)| is_listed(groups, group) && is_listed(versions, version))
    };
    match key.split('/').collect::<Vec<_>>()[..] {
        ["v1", ..] | ["api", "v1", ..] => true,
        [group, version] => is_listed(allowed::API_LEVELS, key) || is_version(group, version),
        [group, version, resource] => is_version(group, version) && resource == resource.to_lowercase(),
        _ => false,
    }
}

fn turns_on(apis: &[&str], version: &str, resource: &str) -> bool {
    let level = if version.contains("alpha") { "api/alpha" } else { "api/beta" };
    ["api/all", level, version, &format!("{version}/{resource}")].iter().any(|key| apis.contains(key))
}

/// For a gate that is off by default. The last mention counts.
fn is_on(arguments: &Arguments, gate: &str) -> bool {
    let mut mentions =
        entries(arguments, FEATURE_GATES).filter_map(|entry| entry.strip_prefix(gate)?.strip_prefix('='));
    mentions.next_back().and_then(values::switch) == Some(true)
}

fn entries<'a>(arguments: &'a Arguments, name: &str) -> impl DoubleEndedIterator<Item = &'a str> + use<'a> {
    get(arguments, name).split_terminator(',')
}

fn get<'a>(arguments: &'a Arguments, name: &str) -> &'a str {
    arguments.get(name).map_or("", String::as_str)
}
