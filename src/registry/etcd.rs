//! Connections to etcd, with a limit on every wait.

use std::net::Ipv4Addr;
use std::time::Duration;

use cairn_api as api;
use cairn_model::ports;
use etcd_client::{Certificate, Client, ConnectOptions, Identity, TlsOptions};
use tonic::Status;

/// What it takes to reach any member of the cluster's etcd.
#[derive(Clone)]
pub struct Etcd {
    tls: TlsOptions,
    limit: Duration,
}

impl Etcd {
    /// The certificates and the key are PEM.
    pub fn new(ca: &str, certificate: &str, key: &str, limit: Duration) -> Self {
        let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(ca));
        Self { tls: tls.identity(Identity::from_pem(certificate, key)), limit }
    }

    /// A client of one member. It connects on first use, and again whenever it must.
    pub async fn client(&self, address: Ipv4Addr) -> Result<Client, Status> {
        let options = ConnectOptions::new().with_tls(self.tls.clone()).with_connect_timeout(self.limit);
        self.call(Client::connect([format!("https://{address}:{}", ports::ETCD_CLIENT)], Some(options))).await
    }

    /// Awaits a request. Whatever goes wrong is UNAVAILABLE: it may work later, or at another control plane.
    pub async fn call<T>(&self, request: impl Future<Output = Result<T, etcd_client::Error>>) -> Result<T, Status> {
        let cause = match tokio::time::timeout(self.limit, request).await {
            Ok(Ok(reply)) => return Ok(reply),
            Ok(Err(etcd_client::Error::GRpcStatus(status))) => format!("etcd: {}", api::explain(&status)),
            Ok(Err(other)) => format!("etcd: {other}"),
            Err(_) => "etcd does not answer; it may have lost quorum".into(),
        };
        Err(Status::unavailable(cause))
    }
}
