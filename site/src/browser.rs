//! The browser's own services: files in and out, the address bar, and what `boot.js` provides.

use std::cell::OnceCell;

use js_sys::{Array, Function, Uint8Array};
use leptos::prelude::{document, request_animation_frame, window};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;
use web_sys::{
    Blob, Element, File, History, HtmlAnchorElement, Response, ScrollIntoViewOptions,
    ScrollLogicalPosition, Storage, Url, Worker,
};
use whyoom_trace::{import, limits, text};

/// The functions that `boot.js` provides.
pub struct Host {
    pub spawn_worker: Function,
    /// Takes an element whose text is base64, and returns the bytes.
    pub decode: Function,
    /// Returns the source of this page, with no trace in it.
    pub blank_page: Function,
}

thread_local! {
    static HOST: OnceCell<Host> = const { OnceCell::new() };
}

impl Host {
    pub fn install(self) {
        HOST.with(|host| drop(host.set(self)));
    }
}

fn call(pick: fn(&Host) -> &Function, argument: &JsValue) -> JsValue {
    HOST.with(|host| pick(host.get().expect("installed at start")).call1(&JsValue::NULL, argument))
        .unwrap_or_default()
}

pub fn spawn_worker() -> Worker {
    call(|host| &host.spawn_worker, &JsValue::NULL).unchecked_into()
}

pub fn blank_page() -> String {
    call(|host| &host.blank_page, &JsValue::NULL).as_string().unwrap_or_default()
}

fn decode(element: &Element) -> Uint8Array {
    call(|host| &host.decode, element).dyn_into().unwrap_or_else(|_| Uint8Array::new_with_length(0))
}

/// The traces that were saved inside this page, with their names.
pub fn embedded() -> Vec<(String, Uint8Array)> {
    let scripts = document().get_elements_by_tag_name("script");
    let is = |script: &Element, kind: &str| script.get_attribute("type").as_deref() == Some(kind);
    let all = (0..scripts.length()).filter_map(|index| scripts.item(index));
    let named = |script: Element| {
        let name = script
            .previous_element_sibling()
            .filter(|before| is(before, "application/x-whyoom-name"));
        (
            name.map_or("trace".into(), |name| {
                String::from_utf8_lossy(&decode(&name).to_vec()).into()
            }),
            decode(&script),
        )
    };
    all.filter(|script| is(script, "application/x-whyoom")).map(named).collect()
}

/// Whether `whyoom view --follow` serves this page.
pub fn follows() -> bool {
    document().document_element().is_some_and(|root| root.has_attribute("data-follows"))
}

pub fn sample(name: &str) -> Option<impl FnOnce() -> Uint8Array + use<>> {
    document().get_element_by_id(&format!("sample-{name}")).map(|element| move || decode(&element))
}

/// Of a file past the limit, only the start is read, to say what it is.
pub async fn read(blob: &Blob) -> Result<Uint8Array, String> {
    if blob.size() <= limits::FILE_BYTES as f64 {
        return read_whole(blob).await;
    }
    let start = read_part(blob, 0..import::START_BYTES as u64).await?.to_vec();
    if !text::is_log(&start) {
        return Err(import::too_large(&start).to_string());
    }
    let unread = text::unread_part(blob.size() as u64);
    let end = read_part(blob, unread.end..blob.size() as u64).await?.to_vec();
    Ok([&start[..unread.start as usize], &end].concat().as_slice().into())
}

async fn read_part(blob: &Blob, part: std::ops::Range<u64>) -> Result<Uint8Array, String> {
    let part = blob.slice_with_f64_and_f64(part.start as f64, part.end as f64);
    read_whole(&part.map_err(|_| "it could not be read")?).await
}

async fn read_whole(blob: &Blob) -> Result<Uint8Array, String> {
    const UNREADABLE: &str =
        "it could not be read. If it has changed, choose it again; a folder cannot be opened";
    let buffer = JsFuture::from(blob.array_buffer()).await;
    Ok(Uint8Array::new(&buffer.map_err(|_| UNREADABLE)?))
}

pub async fn fetch(url: &str) -> Result<Uint8Array, String> {
    const BLOCKED: &str = "the browser could not fetch it. Either its server does not allow other sites to read it \
        (CORS), or you are offline. Download the file and drop it here";
    let response: Response =
        JsFuture::from(window().fetch_with_str(url)).await.map_err(|_| BLOCKED)?.unchecked_into();
    if !response.ok() {
        return Err(format!(
            "its server answered {}; check the link, or ask for the file",
            response.status()
        ));
    }
    let blob = JsFuture::from(response.blob().map_err(|_| BLOCKED)?).await.map_err(|_| BLOCKED)?;
    read(blob.unchecked_ref()).await
}

pub fn files(list: Option<web_sys::FileList>) -> Vec<File> {
    list.map_or_else(Vec::new, |list| {
        (0..list.length()).filter_map(|index| list.item(index)).collect()
    })
}

pub fn save(name: &str, bytes: &[u8]) {
    let blob = Blob::new_with_u8_array_sequence(&Array::of1(&Uint8Array::from(bytes)));
    if let Ok(url) = blob.and_then(|blob| Url::create_object_url_with_blob(&blob)) {
        save_url(name, &url);
    }
}

pub fn save_url(name: &str, url: &str) {
    if let Ok(link) =
        document().create_element("a").map(JsCast::unchecked_into::<HtmlAnchorElement>)
    {
        link.set_href(url);
        link.set_download(name);
        link.click();
    }
}

/// Returns whether it worked: a sandboxed or insecure page has no clipboard.
pub async fn copy(text: &str) -> bool {
    let clipboard = window().navigator().clipboard();
    !clipboard.is_undefined() && JsFuture::from(clipboard.write_text(text)).await.is_ok()
}

pub fn select(element: &Element) {
    if let Ok(Some(selection)) = window().get_selection() {
        let _ = selection.select_all_children(element);
    }
}

pub fn fragment() -> String {
    window().location().hash().unwrap_or_default().trim_start_matches('#').to_owned()
}

/// Writes the part of the address after `#`, as a new entry in the history or over the last one. In
/// a notebook's frame there is no address, and this does nothing.
pub fn set_fragment(fragment: &str, is_new_entry: bool) {
    let write =
        if is_new_entry { History::push_state_with_url } else { History::replace_state_with_url };
    let _ = window()
        .history()
        .and_then(|history| write(&history, &JsValue::NULL, "", Some(&format!("#{fragment}"))));
}

pub fn scroll_to_top() {
    window().scroll_to_with_x_and_y(0.0, 0.0);
}

/// Scrolls the first element that matches into view, once what has just changed is on the page. It
/// scrolls no further than it must, unless the element is to be at the `top`.
pub fn reveal(selector: &'static str, top: bool) {
    request_animation_frame(move || {
        let options = ScrollIntoViewOptions::new();
        options.set_block(if top {
            ScrollLogicalPosition::Start
        } else {
            ScrollLogicalPosition::Nearest
        });
        if let Ok(Some(element)) = document().query_selector(selector) {
            element.scroll_into_view_with_scroll_into_view_options(&options);
        }
    });
}

/// Local storage. A sandboxed page has none.
pub fn storage() -> Option<Storage> {
    window().local_storage().ok().flatten()
}

/// This page's address, if it is on the web, where a link to it means something to others.
pub fn public_address() -> Option<String> {
    // The address of a followed trace holds its token, and is of no use to anyone else.
    let address =
        window().location().href().ok().filter(|it| it.starts_with("http") && !follows())?;
    address.split(['#', '?']).next().map(String::from)
}
