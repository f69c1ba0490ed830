//! Each argument's type and bounds. The cases are from the validation in Kubernetes 1.34's source.

use cairn_api as api;
use cairn_model::{ClusterFile, ClusterSpec};

use super::{file, spec};

const API_SERVER: &str = "[settings.api_server_args]";
const KUBELET: &str = "[settings.kubelet_args]";
const OIDC: &str = "oidc-client-id = 'k'\noidc-issuer-url = 'https://login.test'\n";

const API_SERVER_TAKES: &str = r#"
oidc-issuer-url = 'https://login.test:8443/realms/~a%20b'
oidc-client-id = 'urn:app|k8s'
oidc-username-claim = 'nickname'
oidc-required-claim = 'team=Zürich "core", east'
oidc-groups-claim = 'https://login.test/claims#groups'
oidc-groups-prefix = 'oidc#'
service-account-jwks-uri = 'https://keys.test/jwks?a=1&b=2'
service-account-max-token-expiration = '1h'
service-account-extend-token-expiration = 'False'
api-audiences = 'https://kubernetes.default.svc.cluster.local,vault'
goaway-chance = '0.02'
watch-cache-sizes = 'secrets#0,deployments.apps#100'
event-ttl = '1.5h'
shutdown-delay-duration = '0'
max-requests-inflight = '0'
default-not-ready-toleration-seconds = '3000000000'
tls-cipher-suites = 'TLS_AES_256_GCM_SHA384,TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256'
feature-gates = 'MutatingAdmissionPolicy=true,ClusterTrustBundle=1,ClusterTrustBundleProjection=true'
runtime-config = 'api/beta=true,imagepolicy.k8s.io/v1alpha1,resource.k8s.io/v1alpha3/devicetaintrules=true,api/v1=true'
"#;

/// Each with a word of its refusal. The API server exits on all of them.
fn api_server_exits_on() -> Vec<(String, &'static str)> {
    let issuer = |url: &str| (format!("oidc-client-id = 'k'\noidc-issuer-url = '{url}'"), "oidc-issuer-url takes");
    let plain = [
        ("goaway-chance = '0.1'", "goaway-chance takes"),
        ("goaway-chance = '1%'", "goaway-chance takes"),
        ("watch-cache-sizes = 'pods=100'", "RESOURCE#SIZE"),
        ("service-account-max-token-expiration = '30m'", "from 1h"),
        ("service-account-jwks-uri = 'http://keys.test'", "https://"),
        ("event-ttl = '4000000000h'", "event-ttl takes"),
        ("tls-cipher-suites = 'ECDHE-RSA-AES128-GCM-SHA256'", "tls-cipher-suites takes"),
        ("tls-cipher-suites = 'TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384'", "for HTTP/2"),
        ("max-requests-inflight = '0'\nmax-mutating-requests-inflight = '0'", "cannot both be 0"),
        ("runtime-config = 'example.org/v1=true'", "has no API"),
        ("runtime-config = 'batch/v2alpha1=true'", "has no API"),
        ("runtime-config = 'apps/v1/Deployments=true'", "has no API"),
    ];
    let mut all: Vec<_> = plain.map(|(lines, cause)| (lines.to_owned(), cause)).into();
    all.push((format!("{OIDC}oidc-required-claim = 'team'"), "CLAIM=VALUE"));
    all.extend(["https://me@login.test", "https://kubernetes.default.svc.cluster.local"].map(issuer));
    all
}

/// What 0.1.0 took, and so may have stored.
#[track_caller]
fn assert_refused_only_as_input(lines: &str, cause: &str) {
    let Err(error) = spec(lines) else { panic!("{lines} passes") };
    assert!(error.0.contains(cause), "{lines}: {error}");
    let stored = ClusterFile::parse(file(lines).as_bytes()).unwrap().into_spec(&"192.0.2.1".parse().unwrap());
    assert_eq!(ClusterSpec::try_from(api::ClusterSpec::from(&stored)), Ok(stored));
}

#[test]
fn what_a_program_would_die_on_is_refused_as_input_and_still_loads_from_a_disk() {
    for (lines, cause) in api_server_exits_on() {
        assert_refused_only_as_input(&format!("{API_SERVER}\n{lines}"), cause);
    }
    for (lines, cause) in [
        ("request-timeout = '0s'", "from 1s"),
        ("feature-gates = 'MutatingAdmissionPolicy=true'", "admissionregistration.k8s.io/v1beta1=true"),
        ("feature-gates = 'MutatingAdmissionPolicy=true'\nruntime-config = 'api/alpha=true'", "needs its API"),
        ("feature-gates = 'DRADeviceTaints=false,DRADeviceTaints=true'", "resource.k8s.io/v1alpha3=true"),
        ("feature-gates = 'ClusterTrustBundle=true'", "certificates.k8s.io/v1beta1=true"),
        ("feature-gates = 'StorageVersionMigrator=true'", "storagemigration.k8s.io/v1alpha1=true"),
    ] {
        assert_refused_only_as_input(&format!("{API_SERVER}\n{lines}"), cause);
    }
    let soft = |level: &str| format!("eviction-soft = '{level}'\neviction-soft-grace-period = 'memory.available=1m'");
    for (lines, cause) in [
        ("container-log-max-files = '1'", "from 2"),
        ("container-log-max-size = '10MB'", "such as 10Mi"),
        ("container-log-max-size = '1.5Gi'", "no fraction"),
        ("container-log-max-size = '10m'", "such as 10Mi"),
        ("max-pods = '0'", "6 to 250"),
        ("max-open-files = '0'", "from 1024"),
        ("sync-frequency = '0s'", "above 0"),
        ("runtime-request-timeout = '0s'", "from 1s"),
        ("cpu-cfs-quota-period = '50ms'", "CustomCPUCFSQuotaPeriod=true"),
        ("cpu-cfs-quota-period = '2s'\nfeature-gates = 'CustomCPUCFSQuotaPeriod=true'", "1ms to 1s"),
        ("registry-burst = '0'", "no image"),
        (&soft("memory.available=1Gi"), "eviction-soft takes"),
        (&soft("memory.available<1GB"), "eviction-soft takes"),
        (&soft("memory.available<101%"), "eviction-soft takes"),
        (&soft("memory.available<0"), "eviction-soft takes"),
        ("eviction-soft-grace-period = 'memory.free=1m'", "of these signals"),
        ("eviction-soft-grace-period = 'memory.available=60'", "grace-period takes"),
        ("eviction-minimum-reclaim = 'nodefs.available=0%'", "reclaim takes"),
        ("allowed-unsafe-sysctls = 'vm.max_map_count'", "for itself"),
        ("allowed-unsafe-sysctls = 'kernel.*'", "for itself"),
        ("allowed-unsafe-sysctls = 'net.*.somaxconn'", "for itself"),
        ("tls-cipher-suites = 'TLS_AES_128_GCM_SHA256'", "for HTTP/2"),
        ("feature-gates = 'ClusterTrustBundleProjection=true'", "the API server's gate"),
    ] {
        assert_refused_only_as_input(&format!("{KUBELET}\n{lines}"), cause);
    }
}

#[test]
fn a_proxy_mirror_or_name_server_in_a_range_is_refused_as_input() {
    for (lines, cause) in [
        ("proxy.url = 'http://10.96.0.8:3128/'", "service range 10.96.0.0/16 overlaps settings.proxy"),
        ("registries.'a.test'.mirrors = ['https://b.test', 'https://10.40.0.8/v2/a']", "mirror 10.40.0.8"),
        ("dns = ['10.64.0.53']", "mesh range 10.64.0.0/16 overlaps settings.dns"),
    ] {
        assert_refused_only_as_input(lines, cause);
    }
}

#[test]
fn what_kubernetes_takes_is_taken() {
    spec(&format!("{API_SERVER}{API_SERVER_TAKES}")).unwrap();
    for lines in [
        "container-log-max-size = '1.5G'",
        "container-log-max-size = '512Ki'",
        "container-log-max-size = '5e7'",
        "pod-max-pids = '-1'",
        "max-open-files = '4294967296'",
        "eviction-max-pod-grace-period = '-1'",
        "volume-stats-agg-period = '-1s'",
        "cpu-cfs-quota-period = '0.1s'",
        "cpu-cfs-quota-period = '1000us'\nfeature-gates = 'CustomCPUCFSQuotaPeriod=True'",
        "registry-burst = '0'\nregistry-qps = '0'",
        "eviction-soft = 'memory.available<1.5Gi,pid.available<0%'\neviction-soft-grace-period = 'memory.available=0'",
        "eviction-minimum-reclaim = 'memory.available=0Mi,nodefs.available=2.5%'",
        "allowed-unsafe-sysctls = 'net.*,kernel.shm*,kernel.sem,fs.mqueue.msg_max,net/ipv4/conf/eth0.1/rp_filter'",
        "tls-cipher-suites = 'TLS_AES_128_GCM_SHA256'\ntls-min-version = 'VersionTLS13'",
    ] {
        spec(&format!("{KUBELET}\n{lines}")).unwrap_or_else(|error| panic!("{lines}: {error}"));
    }
    spec("proxy = { url = 'http://proxy.test', no_proxy = ['*', '*.corp.test', 'Git.Corp.Test:22'] }").unwrap();
}

#[test]
fn the_real_api_server_agrees() {
    use std::fs;
    use std::net::Ipv4Addr;

    use cairn_kube::client;
    use cairn_kube::pki::Pki;

    use crate::support::netns::{Network, PATIENCE, within};
    use crate::support::servers;

    let (network, folder, pki) = (Network::new(), tempfile::tempdir().unwrap(), Pki::generate().unwrap());
    let (host, address) = (network.host("192.0.2.1/24"), Ipv4Addr::new(192, 0, 2, 1));
    let _etcd = servers::etcd(&host, folder.path(), &pki, "one", address, &[]);
    let start = |lines: &str| {
        let arguments = ClusterFile::parse(file(&format!("{API_SERVER}\n{lines}")).as_bytes()).unwrap().settings;
        let flags: Vec<_> = arguments.api_server_args.iter().map(|(name, value)| format!("--{name}={value}")).collect();
        servers::api_server(&host, folder.path(), &pki, address, &flags)
    };
    for (lines, _) in api_server_exits_on() {
        let mut server = start(&lines);
        within(PATIENCE * 2, &format!("the API server exits on {lines}"), || server.has_ended());
        fs::remove_file(&server.log).unwrap();
    }
    let _server = start(API_SERVER_TAKES);
    let is_ready = || host.block_on(async { client::check_ready(&client::local(&pki).await.unwrap()).await.is_ok() });
    within(PATIENCE * 4, "the API server is ready", is_ready);
}
