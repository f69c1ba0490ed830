//! The API server's first authorizer. It denies kubelets and people whose credentials have ended, and allows nothing.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cairn_model::{NodeId, NodeName};
use futures::future::{TryFutureExt, ready};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::authorization::v1::{SubjectAccessReview, SubjectAccessReviewStatus};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::kubelet;
use super::operators::Person;

const MAX_REVIEW_BYTES: usize = 256 << 10;
/// The API server needs one for each review under way, and by default works on 600 requests at once.
const MAX_CONNECTIONS: usize = 1024;
/// After a failed accept, such as for want of descriptors.
pub(super) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves reviews. `live_name` gives the name of a node whose credentials still work,
/// and `is_valid` says the same of the owner or an operator.
pub async fn serve<F>(
    listener: TcpListener,
    live_name: impl Fn(NodeId) -> F + Clone + Send + 'static,
    is_valid: impl Fn(Person) -> bool + Clone + Send + 'static,
) -> Infallible
where
    F: Future<Output = Option<NodeName>> + Send + 'static,
{
    let mut open = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (live_name, is_valid) = (live_name.clone(), is_valid.clone());
        let service = service_fn(move |request| {
            answer(request, live_name.clone(), is_valid.clone())
                .or_else(|error| ready(Response::builder().status(StatusCode::BAD_REQUEST).body(format!("{error:#}"))))
        });
        make_room(&mut open);
        open.push_back(tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service)));
    }
}

/// The oldest goes. A review that fails is a denial, so idle connections must not keep the API server out.
fn make_room<T>(open: &mut VecDeque<JoinHandle<T>>) {
    open.retain(|connection| !connection.is_finished());
    if open.len() >= MAX_CONNECTIONS
        && let Some(oldest) = open.pop_front()
    {
        oldest.abort();
    }
}

async fn answer<F>(
    request: Request<Incoming>,
    live_name: impl Fn(NodeId) -> F,
    is_valid: impl Fn(Person) -> bool,
) -> Result<Response<String>>
where
    F: Future<Output = Option<NodeName>>,
{
    let body = Limited::new(request.into_body(), MAX_REVIEW_BYTES).collect().await.map_err(|error| anyhow!(error))?;
    let mut review: SubjectAccessReview = serde_json::from_slice(&body.to_bytes()).context("not a review")?;
    let user = review.spec.user.as_deref().unwrap_or_default();
    let claimed = user.strip_prefix(kubelet::USER_PREFIX);
    let groups = review.spec.groups.as_deref().unwrap_or_default();
    let registered = match kubelet::node_id(groups) {
        Some(id) => live_name(id).await,
        None => None,
    };
    let (denied, reason) = match Person::of(user, groups).filter(|_| claimed.is_none()) {
        Some(owner @ Person::Owner { .. }) => (!is_valid(owner), "this kubeconfig is revoked; run `cairn kubeconfig`"),
        Some(operator) => (!is_valid(operator), "this operator's credential is not valid in Cairn's registry"),
        None => (
            registered.is_none_or(|name| Some(name.as_str()) != claimed),
            "this node is not in Cairn's registry, or is isolated",
        ),
    };
    review.status = Some(SubjectAccessReviewStatus {
        denied: Some(denied),
        reason: denied.then(|| reason.into()),
        ..Default::default()
    });
    Ok(Response::builder().header("content-type", "application/json").body(serde_json::to_string(&review)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn at_the_limit_the_oldest_connection_is_closed() {
        let (held, closed) = tokio::sync::oneshot::channel::<()>();
        let mut open = VecDeque::from([tokio::spawn(async move {
            let _held = held;
            std::future::pending::<()>().await;
        })]);
        for count in 1..=MAX_CONNECTIONS {
            make_room(&mut open);
            assert_eq!(open.len(), count.min(MAX_CONNECTIONS - 1));
            open.push_back(tokio::spawn(std::future::pending()));
        }
        assert!(closed.await.is_err());
    }
}
