//! Reaching a control plane when the registry cannot say where they are.

use std::collections::BTreeSet;
use std::error::Error;
use std::time::Duration;

use anyhow::Result;
use cairn_api as api;
use cairn_channel::Unreachable;
use cairn_model::{Endpoint, JoinConfig, ports};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};
use tonic::{Code, Response, Status};

use super::Agent;

/// Each try costs a quote, so the next endpoint waits this long for the one before it.
const HEAD_START: Duration = Duration::from_secs(2);

/// A control plane's answer that asking again will not change.
#[derive(Debug, thiserror::Error)]
#[error("{}", api::explain(.0))]
pub struct Denied(pub Status);

/// Marks an [`Unreachable`] that is a control plane's own word.
#[derive(Debug, thiserror::Error)]
#[error("the control plane answers")]
struct Deferred;

impl Agent {
    /// Notes where control planes are said to be, the newest first. Nothing there is trusted before it is checked.
    pub fn hint(&self, endpoints: impl IntoIterator<Item = Endpoint>) {
        self.hints.send_modify(|hints| {
            *hints = distinct(endpoints.into_iter().chain(hints.drain(..)));
            hints.truncate(JoinConfig::MAX_ENDPOINTS);
        });
    }

    /// Every place where a control plane may be.
    pub fn endpoints(&self, known: impl IntoIterator<Item = Endpoint>) -> Vec<Endpoint> {
        let configured = self.config.join.iter().flat_map(|join| join.endpoints.clone());
        let hints = self.hints.borrow().clone();
        distinct(hints.into_iter().chain(known).chain(configured))
    }
}

/// The first success. Otherwise the failure that says most: a denial, a refusal, a reason to wait, and last a silence.
pub async fn first_answer<T, F>(endpoints: Vec<Endpoint>, ask: impl Fn(Endpoint) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let (mut waiting, mut asked) = (endpoints.into_iter(), FuturesUnordered::new());
    let mut worst = anyhow::Error::from(Unreachable("no control plane is known".into()));
    let weight = |error: &anyhow::Error| (error.is::<Denied>(), !error.is::<Unreachable>(), error.is::<Deferred>());
    loop {
        asked.extend(waiting.next().map(&ask));
        match timeout(HEAD_START, asked.next()).await {
            Ok(Some(Ok(answer))) => return Ok(answer),
            Ok(Some(Err(error))) if weight(&error) >= weight(&worst) => worst = error,
            Ok(None) => return Err(worst),
            _ => {}
        }
    }
}

/// Awaits a control plane's reply. An error is [`Unreachable`] or [`Denied`].
pub async fn reply<T>(limit: Duration, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    tokio::select! {
        outcome = call => match outcome {
            Ok(response) => Ok(response.into_inner()),
            Err(status) if status.code() == Code::Unavailable && status.source().is_none() => {
                Err(anyhow::Error::from(Unreachable(api::explain(&status))).context(Deferred))
            }
            Err(status) if api::is_transient(&status) || status.code() == Code::Internal => {
                Err(Unreachable(api::explain(&status)).into())
            }
            Err(status) => Err(Denied(status).into()),
        },
        () = sleep(limit) => Err(Unreachable("the control plane does not answer".into()).into()),
    }
}

fn distinct(endpoints: impl Iterator<Item = Endpoint>) -> Vec<Endpoint> {
    let mut seen = BTreeSet::new();
    endpoints.filter(|endpoint| seen.insert(endpoint.or_port(ports::AGENT))).collect()
}
