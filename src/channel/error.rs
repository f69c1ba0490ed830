//! The three ways in which talking to a node fails.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use cairn_attest::{Refusal, refusal};
use cairn_model::{Endpoint, Invalid, ports};
use rustls::AlertDescription;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One end does not accept the other. A retry will not help.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Unreachable(#[from] Unreachable),
    /// Anything else, such as a fault of this machine's TPM.
    #[error("{0:#}")]
    Local(anyhow::Error),
}

/// The other end did not answer, or went away before the connection was ready. It is worth a retry.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

impl Error {
    /// The same kind of error, with `context` before its text.
    pub fn context(self, context: impl Display) -> Self {
        match self {
            Self::Refused(refusal) => refusal.reworded(|cause| format!("{context}: {cause}")).into(),
            Self::Unreachable(cause) => Unreachable(format!("{context}: {cause}")).into(),
            Self::Local(error) => Self::Local(error.context(context.to_string())),
        }
    }

    /// Names the endpoint that was dialled.
    pub fn at(self, endpoint: &Endpoint) -> Self {
        self.context(format_args!("cannot connect to {}", endpoint.or_port(ports::AGENT)))
    }

    /// Sorts a failure of the connection into those worth a retry and refusals.
    pub(crate) fn of_connection(error: io::Error) -> Self {
        use rustls::Error::{AlertReceived, InvalidCertificate};
        match error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()) {
            Some(AlertReceived(AlertDescription::NoApplicationProtocol)) => {
                Unreachable("the node is not a member of a cluster yet".into()).into()
            }
            Some(AlertReceived(AlertDescription::AccessDenied)) => {
                let cause = "it may have expired by the node's clock, or be from before a restore";
                refusal!(CertificateRejected, "the node does not accept our certificate; {cause}").into()
            }
            Some(InvalidCertificate(cause)) => {
                refusal!(BadSignature, "the server did not prove its TLS key: {cause}").into()
            }
            Some(cause) => Unreachable(format!("TLS failed: {cause}")).into(),
            None if error.kind() == ErrorKind::UnexpectedEof => {
                let cause = "the node may be restarting, or at a limit on connections";
                Unreachable(format!("the connection was closed before it was ready; {cause}")).into()
            }
            None => Unreachable(error.to_string()).into(),
        }
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Local(error)
    }
}

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Self::Local(invalid.into())
    }
}
