//! `http://` and `https://`: one file.

use http::{Method, header};
use reqwest::Response;

use super::{
    Client, Download, Remote,
    client::parse_url,
    sink::{Sink, file_name},
};
use crate::failure::Result;

pub(super) async fn download(client: &Client, remote: &Remote, mut sink: Sink) -> Result<Download> {
    let response = ask(client, remote, Method::GET).await?;
    let (revision, name) = (validator(&response), file_name(parse_url(&remote.url)?.path()).to_owned());
    let digest = sink.save_response(&name, response).await?;
    Ok(Download { path: sink.root.join(name), digest, revision })
}

pub(super) async fn revision(client: &Client, remote: &Remote) -> Result<Option<String>> {
    Ok(validator(&ask(client, remote, Method::HEAD).await?))
}

async fn ask(client: &Client, remote: &Remote, method: Method) -> Result<Response> {
    let authorization = remote.credentials.for_web()?;
    client.trusting(&remote.credentials)?.ask(method, parse_url(&remote.url)?, authorization.as_ref()).await
}

/// What tells this version of a file from the next. A failure gives none: a URL signed for GET refuses HEAD.
pub(super) fn validator(response: &Response) -> Option<String> {
    let text = |name| response.headers().get(name)?.to_str().ok();
    let version = text(header::ETAG).or_else(|| text(header::LAST_MODIFIED))?;
    response.status().is_success().then(|| format!("{version} {}", text(header::CONTENT_LENGTH).unwrap_or_default()))
}
