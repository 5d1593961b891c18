import { jest } from '@jest/globals';

/** Some libraries are CommonJS and require Nest, which is ESM. Node allows that, but Jest does not before Node 24. */
export async function letCommonJsRequireNest() {
  for (const name of [
    '@nestjs/common',
    '@nestjs/core',
    '@nestjs/core/injector/injector',
    '@nestjs/core/errors/exceptions/unknown-dependencies.exception',
  ]) {
    const loaded = await import(name);
    jest.doMock(name, () => loaded);
  }
}
