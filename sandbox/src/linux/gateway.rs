//! A server on the program's loopback that passes reads on to the Hugging Face Hub, and nothing else.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use ureq::{
    Agent, Body, Proxy,
    http::{HeaderMap, Request, Response, StatusCode, Uri, header},
    tls::{RootCerts, TlsConfig},
};

use crate::Program;

const HUB: &str = "https://huggingface.co";
const REQUEST_HEADERS: [&str; 6] =
    ["accept", "authorization", "content-type", "if-none-match", "range", "user-agent"];
/// The Hub gives these with its redirect to a file's storage, and clients look for them.
const FILE_HEADERS: [&str; 3] = ["x-repo-commit", "x-linked-etag", "x-linked-size"];
const RESPONSE_HEADERS: [&str; 9] = [
    "accept-ranges",
    "content-length",
    "content-range",
    "content-type",
    "etag",
    "link",
    "retry-after",
    "x-error-code",
    "x-error-message",
];
const MOST_HEADERS: usize = 64;
const LARGEST_REQUEST: u64 = 1 << 20;
const MOST_REDIRECTS: usize = 8;
const REFUSAL: &str = "whyoom's sandbox lets a program read from the Hub, and not change it";

/// Points Hugging Face's libraries at the gateway.
pub fn announce(address: SocketAddr, program: &mut Program) {
    program.set("HF_ENDPOINT", format!("http://{address}"));
    // Xet fetches from servers of its own.
    program.set("HF_HUB_DISABLE_XET", "1");
    program.set("HF_HUB_DISABLE_TELEMETRY", "1");
    for name in ["no_proxy", "NO_PROXY"] {
        let others = program.variable(name).map(|it| format!(",{}", it.display()));
        program.set(name, format!("{}{}", address.ip(), others.unwrap_or_default()));
    }
}

#[derive(Clone)]
pub struct Gateway {
    /// The user's own mirror, or else the Hub.
    hub: String,
    agent: Agent,
    refused: Arc<Mutex<BTreeSet<String>>>,
}

impl Gateway {
    /// Starts serving, on threads that run until the keeper exits.
    pub fn start(listener: TcpListener, program: &Program) -> Self {
        let hub = program.variable("HF_ENDPOINT").map_or(HUB.into(), |it| it.to_string_lossy());
        // ring lacks post-quantum key exchange. The provider that has it takes minutes to compile.
        #[allow(deprecated)]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let settings = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(Proxy::try_from_env())
            .tls_config(tls.build());
        let (hub, agent) = (hub.trim_end_matches('/').into(), settings.build().into());
        let gateway = Gateway { hub, agent, refused: Arc::default() };
        let server = gateway.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || server.serve(&client));
            }
        });
        gateway
    }

    pub fn refused(&self) -> BTreeSet<String> {
        self.refused.lock().map(|it| it.clone()).unwrap_or_default()
    }

    /// Answers one request, and then closes the connection.
    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        let mut input = BufReader::new(client);
        let (mut request, length) = read_head(&mut input)?;
        let (method, path) = (request.method().as_str(), request.uri().path());
        if !is_read(method, path) || length > LARGEST_REQUEST {
            if let Ok(mut refused) = self.refused.lock() {
                refused.insert(format!("{method} {path}"));
            }
            // A client reads no answer before it has sent everything.
            io::copy(&mut input.take(length), &mut io::sink())?;
            return write_error(client, StatusCode::FORBIDDEN, REFUSAL);
        }
        input.take(length).read_to_end(request.body_mut())?;
        // If the Hub cannot be reached, the client sees a broken connection, and uses its cache.
        let (head, body) = self.fetch(request).map_err(io::Error::other)?.into_parts();
        let own = format!("http://{}", client.local_addr()?);
        let mut text = format!("HTTP/1.1 {}\r\nconnection: close\r\n", head.status);
        for name in RESPONSE_HEADERS.into_iter().chain(FILE_HEADERS) {
            if let Some(value) = head.headers.get(name).and_then(|it| it.to_str().ok()) {
                // The address of a listing's next page must lead here too.
                text += &format!("{name}: {}\r\n", value.replace(&self.hub, &own));
            }
        }
        client.write_all((text + "\r\n").as_bytes())?;
        io::copy(&mut body.into_reader(), &mut client).map(drop)
    }

    /// Follows redirects, which lead to hosts that the program cannot reach.
    fn fetch(&self, mut request: Request<Vec<u8>>) -> Result<Response<Body>, ureq::Error> {
        let parse =
            |address: String| address.parse::<Uri>().map_err(|it| ureq::Error::Http(it.into()));
        *request.uri_mut() = parse(format!("{}{}", self.hub, request.uri()))?;
        let mut about_file = HeaderMap::new();
        for _ in 0..MOST_REDIRECTS {
            let mut response = match request.method().as_str() {
                "POST" => self.agent.run(request.clone())?,
                _ => self.agent.run(request.clone().map(drop))?,
            };
            for name in FILE_HEADERS {
                response.headers().get(name).map(|value| about_file.insert(name, value.clone()));
            }
            let location = response.headers().get(header::LOCATION).and_then(|it| it.to_str().ok());
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                response.headers_mut().extend(about_file);
                return Ok(response);
            };
            let origin = |uri: &Uri| {
                format!(
                    "{}://{}",
                    uri.scheme_str().unwrap_or(""),
                    uri.authority().map_or("", |it| it.as_str())
                )
            };
            let from = origin(request.uri());
            let next = parse(if location.starts_with('/') {
                format!("{from}{location}")
            } else {
                location.into()
            })?;
            if origin(&next) != from {
                request.headers_mut().remove(header::AUTHORIZATION);
            }
            *request.uri_mut() = next;
        }
        Err(ureq::Error::TooManyRedirects)
    }
}

/// Whether a request only reads. The one POST that does asks for facts about files, as in
/// `/api/datasets/me/set/paths-info/main`.
fn is_read(method: &str, path: &str) -> bool {
    let parts: Vec<&str> = path.split('/').collect();
    let is_plain = |part: &&str| !part.starts_with('.') && !part.contains(['%', '\\']);
    let asks_about_files = match parts[..] {
        ["", "api", "models" | "datasets" | "spaces", ref repository @ .., "paths-info", _] => {
            // With a repository named `commit`, the Hub could take the path for a request to
            // commit.
            repository.len() == 2 && repository.iter().all(is_plain) && repository[1] != "commit"
        }
        _ => false,
    };
    matches!(method, "GET" | "HEAD") || (method == "POST" && asks_about_files)
}

/// Reads a request up to its body, and returns it with the body's length.
fn read_head(input: &mut impl BufRead) -> io::Result<(Request<Vec<u8>>, u64)> {
    let (mut text, mut input) = (Vec::new(), input.take(LARGEST_REQUEST));
    while !text.ends_with(b"\r\n\r\n") {
        if input.read_until(b'\n', &mut text)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    head.parse(&text).map_err(io::Error::other)?;
    // Anything but a path could name another host, once it follows the Hub's name.
    let path = head.path.filter(|it| it.starts_with('/')).ok_or(io::ErrorKind::InvalidInput)?;
    let mut request = Request::builder().method(head.method.unwrap_or_default()).uri(path);
    let mut length = 0;
    for one in head.headers {
        let name = one.name.to_ascii_lowercase();
        if name == "content-length" {
            length = String::from_utf8_lossy(one.value).parse().map_err(io::Error::other)?;
        } else if REQUEST_HEADERS.contains(&&*name) {
            request = request.header(name, one.value);
        }
    }
    Ok((request.body(Vec::new()).map_err(io::Error::other)?, length))
}

fn write_error(mut client: &TcpStream, status: StatusCode, message: &str) -> io::Result<()> {
    let headers = format!("x-error-message: {message}\r\ncontent-length: {}", message.len());
    write!(client, "HTTP/1.1 {status}\r\nconnection: close\r\n{headers}\r\n\r\n{message}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reads_pass() {
        assert!(is_read("HEAD", "/me/net/resolve/main/config.json"));
        assert!(is_read("POST", "/api/datasets/me/set/paths-info/main"));
        for (method, path) in [
            ("POST", "/api/models/me/net/commit/main"),
            ("POST", "/api/models/me/net/commit/paths-info/main"),
            ("POST", "/api/models/net/commit/paths-info/main"),
            ("POST", "/api/models/../repos/paths-info/main"),
            ("PUT", "/api/datasets/me/set/paths-info/main"),
            ("DELETE", "/api/repos/delete"),
        ] {
            assert!(!is_read(method, path), "{method} {path}");
        }
    }

    #[test]
    fn a_request_cannot_name_another_host() {
        for target in ["@other.test/", ".other.test/", "http://other.test/"] {
            assert!(read_head(&mut format!("GET {target} HTTP/1.1\r\n\r\n").as_bytes()).is_err());
        }
    }

    #[test]
    fn only_listed_headers_pass() {
        let text = "GET /a?b HTTP/1.1\r\nRange: bytes=1-\r\nX-HTTP-Method-Override: DELETE\r\n\r\n";
        let (request, _) = read_head(&mut text.as_bytes()).unwrap();
        assert_eq!(request.headers().keys().collect::<Vec<_>>(), ["range"]);
    }
}
