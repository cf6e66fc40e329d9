// The API reference. Its examples name a model only if the OpenAPI document is fetched with a key, so this page starts
// with the dashboard's key, and fetches the document again when another key is authorized.

import { getKey, toHeaderValue } from "../api.js";

const DOCUMENT_URL = new URL("openapi.json", location).href;
let key = getKey();

function addKeyToDocumentRequest(request) {
  if (request.loadSpec && request.url === DOCUMENT_URL && key) request.headers.authorization = `Bearer ${key}`;
  return request;
}

// Swagger UI keeps the body of an operation that has been opened, so each key gets a new instance.
function renderReference() {
  const element = Object.assign(document.createElement("div"), { id: "reference" });
  document.getElementById("reference").replaceWith(element);
  const wrapAuthorize = (authorize) => (credentials) => {
    const [result, newKey] = [authorize(credentials), toHeaderValue(credentials.key?.value ?? "")];
    if (newKey !== key) {
      key = newKey;
      setTimeout(renderReference);
    }
    return result;
  };
  const swaggerUi = SwaggerUIBundle({
    url: DOCUMENT_URL,
    domNode: element,
    deepLinking: true,
    validatorUrl: null,
    requestInterceptor: addKeyToDocumentRequest,
    plugins: [() => ({ statePlugins: { auth: { wrapActions: { authorize: wrapAuthorize } } } })],
    onComplete: () => key && swaggerUi.preauthorizeApiKey("key", key),
  });
}

renderReference();
