//! The things that can be opened: files, pasted text, and what an address names.

use js_sys::Uint8Array;
use whyoom_analyzer_wasm::queries::Origin;

use crate::{browser, spot::Source};

#[derive(Clone)]
pub enum Input {
    File(web_sys::File),
    Pasted(String),
    Url(String),
    /// A name, and bytes that the page itself has.
    Inside(String, Uint8Array),
    Sample(String),
}

impl Input {
    /// What a source stands for. Only the app knows the files that were chosen.
    pub fn of(source: &Source) -> Vec<Input> {
        match source.clone() {
            Source::Page => browser::embedded()
                .into_iter()
                .map(|(name, bytes)| Input::Inside(name, bytes))
                .collect(),
            Source::Chosen(_) | Source::Closed => Vec::new(),
            Source::Url(url) => vec![Input::Url(url)],
            Source::Sample(name) => vec![Input::Sample(name)],
            Source::Capsule(text) => vec![Input::Inside("link".into(), text.as_bytes().into())],
        }
    }

    pub fn name(&self) -> String {
        match self {
            Input::File(file) => file.name(),
            Input::Pasted(_) => "pasted text".into(),
            // A query may hold a signature, which is a secret.
            Input::Url(url) => url
                .split('?')
                .next()
                .and_then(|it| it.rsplit('/').next())
                .unwrap_or_default()
                .into(),
            Input::Inside(name, _) | Input::Sample(name) => name.clone(),
        }
    }

    pub fn origin(&self) -> Origin {
        match self {
            Input::File(_) | Input::Inside(..) => Origin::File,
            Input::Pasted(_) => Origin::Pasted,
            Input::Url(_) | Input::Sample(_) => Origin::Other,
        }
    }

    pub async fn read(&self) -> Result<Uint8Array, String> {
        match self {
            Input::File(file) => browser::read(file).await,
            Input::Pasted(text) => Ok(text.as_bytes().into()),
            Input::Url(url) => browser::fetch(url).await,
            // The worker takes over what it is sent, so it gets a copy.
            Input::Inside(_, bytes) => Ok(bytes.slice(0, bytes.length())),
            Input::Sample(name) => browser::sample(name)
                .map(|decode| decode())
                .ok_or("this page has no such sample".into()),
        }
    }
}
