// Classifier and image models. The host has the catalog and the keys.

import { request } from "native";

async function listed(type, provider, available) {
  const all = await request("listModels", [type, available], "the type of model");
  return provider === undefined ? all : all.filter((model) => model.provider === provider);
}

async function getModelOfType(type, provider, id) {
  if (typeof provider !== "string" || typeof id !== "string") {
    throw new TypeError("Use models.getModelOfType(type, provider, id), with three strings");
  }
  return (await listed(type, provider, false)).find((model) => model.id === id);
}

async function operate(name, model, rest) {
  if (typeof model?.provider !== "string" || typeof model.id !== "string") {
    throw new TypeError(`${name}() takes a {provider, id} first. models.getAvailableOfType(type) lists them`);
  }
  return request(name, { model: { provider: model.provider, id: model.id }, ...rest }, `the arguments of ${name}`);
}

export const models = {
  getModelsOfType: (type, provider) => listed(type, provider, false),
  getAvailableOfType: (type, provider) => listed(type, provider, true),
  getModelOfType,
  classify: (model, context) => operate("models.classify", model, { context }),
  generateImages: (model, context, options) => operate("models.generateImages", model, { context, options }),
};
