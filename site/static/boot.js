// Unpacks and compiles the main WASM module, and starts it twice: as the page, and as its worker.
(async () => {
  const decode = (element) => {
    const text = element.textContent;
    if (Uint8Array.fromBase64) return Uint8Array.fromBase64(text);
    const characters = atob(text);
    return new Uint8Array(characters.length).map((_, index) => characters.charCodeAt(index));
  };

  // The page as it was built, for "save as HTML": no trace, no samples, nothing drawn.
  const blank = document.documentElement.cloneNode(true);
  blank.querySelectorAll('[type^="application/x-whyoom"], [id^="sample-"]').forEach((one) => one.remove());
  blank.removeAttribute("data-hosted");
  blank.removeAttribute("data-follows");

  function inWorker() {
    onmessage = ({ data: module }) => {
      wasm_bindgen.initSync({ module });
      onmessage = ({ data: [request, file] }) => wasm_bindgen.serve(request, file);
    };
  }

  // The build puts the bindings of site/unpack here. They define a `wasm_bindgen` of their own.
  const unpacker = (() => {
    /* glue */
    return wasm_bindgen;
  })();
  const packed = new Blob([decode(document.getElementById("unpacker"))]);
  const unpacked = new Response(packed.stream().pipeThrough(new DecompressionStream("gzip")));
  await unpacker({ module_or_path: await unpacked.arrayBuffer() });
  const module = await WebAssembly.compile(unpacker.unpack(document.getElementById("wasm").textContent));
  const source = [document.getElementById("glue").textContent, `;(${inWorker})()`];
  const workerUrl = URL.createObjectURL(new Blob(source, { type: "text/javascript" }));

  await wasm_bindgen({ module_or_path: module });
  wasm_bindgen.start(
    () => {
      const worker = new Worker(workerUrl);
      worker.postMessage(module);
      return worker;
    },
    decode,
    () => "<!DOCTYPE html>\n" + blank.outerHTML,
  );

  if (document.documentElement.hasAttribute("data-hosted") && location.protocol !== "file:") {
    navigator.serviceWorker?.register("service-worker.js").catch(() => {});
  }
})();
