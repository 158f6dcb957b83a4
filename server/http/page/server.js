// Calls the server's public routes. Paths are relative, so the page also works behind a prefix.
import { byId } from "./dom.js";

// Gives the answer's text, and throws its "error" unless it is a 200 or a refused model's report.
export function send(method, path, body = null, onProgress = null) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
    const token = byId("token").value.trim();
    if (token) request.setRequestHeader("Authorization", `Bearer ${token}`);
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = () => reject(new Error("The server cannot be reached."));
    request.onload = () => {
      if (request.status === 200 || request.status === 422) return resolve(request.response);
      const ours = request.getResponseHeader("Content-Type") === "application/json";
      reject(new Error(ours ? JSON.parse(request.response).error : `HTTP ${request.status}`));
    };
    request.send(body);
  });
}

export const call = async (...request) => JSON.parse(await send(...request));

export const adminPath = (name) => `onnxd/v1/models/${encodeURIComponent(name)}`;
export const modelPath = (name) => `v2/models/${encodeURIComponent(name)}`;
