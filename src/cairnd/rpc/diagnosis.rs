//! A node's logs and its report.

use std::sync::Arc;

use cairn_api::{self as api, diagnosis_server};
use cairn_trust::{Node, gate};
use futures::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status};

use super::{audit, open};
use crate::audit::Audit;
use crate::diagnosis::reading::Reader;
use crate::diagnosis::{Diagnosis, report};

/// The longest name of a pod fits.
const MAX_REQUEST: usize = 4 << 10;

pub struct DiagnosisService {
    node: Node,
    audit: Audit,
    diagnosis: Arc<Diagnosis>,
}

pub fn server(
    node: &Node,
    audit: &Audit,
    diagnosis: &Arc<Diagnosis>,
) -> diagnosis_server::DiagnosisServer<DiagnosisService> {
    let service = DiagnosisService { node: node.clone(), audit: audit.clone(), diagnosis: diagnosis.clone() };
    diagnosis_server::DiagnosisServer::new(service).max_decoding_message_size(MAX_REQUEST)
}

#[tonic::async_trait]
impl diagnosis_server::Diagnosis for DiagnosisService {
    type ReadLogsStream = BoxStream<'static, Result<api::LogChunk, Status>>;

    async fn read_logs(
        &self,
        request: Request<api::ReadLogsRequest>,
    ) -> Result<Response<Self::ReadLogsStream>, Status> {
        let (caller, request) = open(request)?;
        gate::check_log(&caller.who, &request.service, &self.node.known(&caller.who))
            .inspect_err(|status| audit::Call::new(&self.audit, &self.node, gate::READ_LOGS, &caller).refuse(status))?;
        let reader = Reader::open(self.diagnosis.clone(), request).await?;
        let chunks = stream::unfold(reader, |mut reader| async move {
            let chunk = reader.next_chunk().await?;
            Some((chunk, reader))
        });
        Ok(Response::new(chunks.map(Ok).boxed()))
    }

    async fn get_report(&self, _: Request<api::GetReportRequest>) -> Result<Response<api::NodeReport>, Status> {
        Ok(Response::new(report::gather(&self.diagnosis).await))
    }
}
